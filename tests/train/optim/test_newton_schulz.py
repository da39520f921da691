import itertools

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from dflash_train.optim.muon import orthogonalised, orthogonalising_flops


def five_plain_rounds(x):
    x = x / x.norm()
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    return x


@pytest.mark.parametrize("decay", [0, 1, 2, 30], ids="singular values fall as n^-{}".format)
def test_rounds_on_the_gram_matrix_equal_plain_ones_and_are_no_less_stable_in_bfloat16(decay):
    torch.manual_seed(decay)
    _, matrix, _ = with_singular_values(torch.arange(1.0, 332).double() ** -decay + 1e-4, 650)

    exact = five_plain_rounds(matrix)
    torch.testing.assert_close(orthogonalised(matrix, 5), exact)

    ours = orthogonalised(matrix.bfloat16(), 5).double()
    plain = five_plain_rounds(matrix.bfloat16()).double()
    assert (ours - exact).norm() < 1.5 * (plain - exact).norm() + 0.02 * exact.norm()
    assert torch.linalg.matrix_norm(ours, 2) < 1.25


def with_singular_values(values, columns):
    left = torch.linalg.qr(torch.randn(len(values), len(values), dtype=values.dtype)).Q
    right = torch.linalg.qr(torch.randn(columns, len(values), dtype=values.dtype)).Q
    return left, left * values @ right.T, right


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_three_steps_keep_the_singular_vectors_and_bring_values_100_times_apart_near_1(scale):
    torch.manual_seed(0)
    values = torch.cat([torch.ones(1), torch.logspace(-0.5, -2, 642)]).double()
    left, matrix, right = with_singular_values(scale * values, 700)

    result = left.T @ orthogonalised(matrix, 3) @ right

    torch.testing.assert_close(result, result.diagonal().diag())
    assert 0.47 < result.diagonal().min() < result.diagonal().max() < 1.53


@pytest.mark.parametrize(("steps", "largest"), [(3, 1.8), (5, 1.25)])
def test_narrow_matrices_of_low_rank_do_not_blow_up_in_bfloat16(steps, largest):
    torch.manual_seed(0)
    for rows, decay, _ in itertools.product([1, 2, 4, 8, 16, 32], [1, 4, 30], range(20)):
        _, matrix, _ = with_singular_values(torch.arange(1.0, rows + 1) ** -decay, 3 * rows)
        assert torch.linalg.matrix_norm(orthogonalised(matrix.bfloat16(), steps).float(), 2) < largest


@pytest.mark.parametrize("steps", [3, 5])
def test_a_matrix_of_zeros_gives_no_update(steps):
    assert not orthogonalised(torch.zeros(8, 20, dtype=torch.bfloat16), steps).any()


@pytest.mark.parametrize("steps", [3, 5])
def test_the_flops_are_those_that_torch_counts(steps):
    with FlopCounterMode(display=False) as counter:
        orthogonalised(torch.empty(2000, 640, device="meta"), steps)
    assert counter.get_total_flops() == orthogonalising_flops((2000, 640), steps)
