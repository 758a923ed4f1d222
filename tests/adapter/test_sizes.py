from dataclasses import astuple

import pytest
import torch

from curlora.adapter import update_sizes
from tests.adapter.helpers import adapt, adapted_layers, one_layer, tiny


@pytest.mark.parametrize("merged", [False, True])
def test_a_case_worked_by_hand(merged):
    model = adapt(one_layer(torch.diag(torch.tensor([3.0, 4.0]))), r=2, alpha=2)
    layer = model.q_proj
    layer.curlora_C["default"] = layer.curlora_R["default"] = layer.weight.detach().clone()
    layer.curlora_U["default"].data = torch.tensor([[0.0, 1.0], [0.0, 0.0]])
    if merged:
        model.merge_adapter()
    # |W| = |C| = |R| = 5 and |U| = 1. The update's one entry is 2 * 3 * 1 * 4.
    [row] = update_sizes(model)
    assert astuple(row) == pytest.approx(("q_proj", 5, 24, 50, 4.8, 10))


def test_every_adapted_layer_has_a_row_within_its_bound():
    model = adapt(tiny("gpt2"), target_modules="all-linear")
    rows = update_sizes(model)
    assert [row.layer for row in rows] == list(adapted_layers(model))
    assert all(0 < row.relative_update < row.relative_bound for row in rows)
