"""oneDNN's products give what torch's own do. They are tested on any CPU that has oneDNN."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from curlora.model import products
from tests.support import tiny_network

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture
def sizes(monkeypatch):
    """Turns oneDNN on for layers of any size, and collects the numbers of rows that it gets."""
    seen, multiply = set(), torch.ops.mkldnn._linear_pointwise

    def noted(rows, *arguments):
        seen.add(len(rows))
        return multiply(rows, *arguments)

    monkeypatch.setattr(products, "prefers_onednn", lambda _: True)
    monkeypatch.setattr(products, "_FEWEST_WEIGHTS", 1)
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", noted)
    return seen


def test_any_number_of_rows_is_multiplied_rightly_with_few_kernels(sizes):
    weight, bias = torch.randn(7, 5), torch.randn(7)
    for count in range(1100):
        rows = torch.randn(1, count, 5)
        torch.testing.assert_close(products.linear(rows, weight, bias), rows @ weight.T + bias)
    assert 20 < len(sizes) < 40


@pytest.mark.parametrize("has_adapter", [True, False])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_the_loss_and_the_gradients_are_those_of_the_stock_model(sizes, family, has_adapter):
    stock, fast = tiny_network(family), tiny_network(family)
    products.use_fast_products(fast)
    ids, found = torch.arange(5, 47).view(2, 21), []
    for network in (stock, fast):
        torch.manual_seed(0)
        config = LoraConfig(target_modules="all-linear", init_lora_weights=False)
        model = get_peft_model(network, config) if has_adapter else network
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        found.append([loss, *(each.grad for each in model.parameters() if each.requires_grad)])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
    assert bool(sizes) == has_adapter
