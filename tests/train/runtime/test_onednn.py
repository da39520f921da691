import pytest
import torch

from dflash_train.runtime.onednn import OneDnnProducts


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")
@pytest.mark.parametrize("inner", [0, 1, 70, 7001])
def test_products_equal_float64_ones_in_every_layout(inner):
    def layouts(rows, columns):
        return torch.randn(rows, columns), torch.randn(columns, rows).T, torch.randn(rows, columns + 3)[:, 3:]

    torch.manual_seed(inner)
    for left in layouts(9, inner):
        for right in layouts(inner, 5):
            into = torch.zeros(9, 8)
            with OneDnnProducts():
                product = left @ right
                torch.mm(left, right, out=into[:, 3:])
            for got in (product, into[:, 3:]):
                torch.testing.assert_close(got.double(), left.double() @ right.double(), atol=1e-3, rtol=1e-5)
