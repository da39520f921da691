import pytest
import torch

from dflash_train.training.newton_schulz import orthogonalised


def five_plain_rounds(x):
    x = x / x.norm()
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    return x


@pytest.mark.parametrize("decay", [0, 1, 2, 30], ids="singular values fall as n^-{}".format)
def test_rounds_on_the_gram_matrix_equal_plain_ones_and_are_no_less_stable_in_bfloat16(decay):
    torch.manual_seed(decay)
    left = torch.linalg.qr(torch.randn(192, 192).double()).Q
    right = torch.linalg.qr(torch.randn(650, 192).double()).Q
    singular_values = torch.arange(1.0, 193) ** -decay + 1e-4
    matrix = left * singular_values @ right.T

    exact = five_plain_rounds(matrix)
    torch.testing.assert_close(orthogonalised(matrix), exact)

    ours = orthogonalised(matrix.bfloat16()).double()
    plain = five_plain_rounds(matrix.bfloat16()).double()
    assert (ours - exact).norm() < 1.5 * (plain - exact).norm() + 0.02 * exact.norm()
    assert torch.linalg.matrix_norm(ours, 2) < 1.25
