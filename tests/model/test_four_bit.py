"""Blockwise products with 4-bit weights, against bitsandbytes' own."""

import pytest
import torch

from curlora.adapter.sampling import prevent_repacking
from curlora.model.four_bit import use_blockwise_products
from curlora.model.quantisation import import_bitsandbytes


@pytest.mark.parametrize(("kind", "is_nested"), [("nf4", False), ("nf4", True), ("fp4", False)])
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
def test_outputs_and_gradients_are_those_of_bitsandbytes(kind, is_nested, dtype, error):
    import_bitsandbytes()
    from bitsandbytes.nn import Linear4bit

    layer = Linear4bit(128, 2100, True, dtype, is_nested, kind).to("cpu")
    prevent_repacking(layer)
    x = torch.randn(2, 5, 128, dtype=dtype, requires_grad=True)
    direction = torch.randn(2, 5, 2100, dtype=dtype)

    def output_and_gradient():
        output = layer(x)
        return output.float(), torch.autograd.grad(output, x, direction)[0].float()

    theirs = output_and_gradient()
    use_blockwise_products(layer)
    assert "forward" in vars(layer)
    for ours, expected in zip(output_and_gradient(), theirs, strict=True):
        assert (ours - expected).norm() < error * expected.norm()
