import itertools
import random
from collections import Counter

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from curlora.adapter import CURLoRAConfig
from curlora.adapter.sampling import sample_factors
from tests.adapter.helpers import adapt, adapted_layers, assert_equal, one_layer, tiny

# Squared norms: columns 1, 4, 5 and rows 1, 5, 4. So their shares p are .1, .4, .5 and .1, .5, .4.
WEIGHT = torch.tensor([[1.0, 0, 0], [0, 2, 1], [0, 0, 2]])


def positions(drawn, among):
    return tuple(among.tolist().index(vector) for vector in drawn.tolist())


def draw(weight, **settings):
    C, R = sample_factors(weight, CURLoRAConfig(**settings), "layer")
    return positions(C.T, weight.T), positions(R, weight)


@pytest.mark.parametrize("replacement", [False, True])
@pytest.mark.parametrize(
    ("settings", "column_odds"),
    [
        ({}, [10, 2.5, 2]),
        ({"smoothing": 0.1}, [5, 2, 1 / 0.6]),
        ({"sampling": "uniform"}, [1, 1, 1]),
        ({"sampling": "norm"}, [0.1, 0.4, 0.5]),
        ({"sampling": "norm", "smoothing": 0.5}, [0.6, 0.9, 1.0]),
    ],
)
def test_pairs_of_draws_follow_the_stated_probabilities(settings, column_odds, replacement):
    trials = 1000
    draws = [draw(WEIGHT, r=2, seed=n, replacement=replacement, **settings) for n in range(trials)]
    pairs = [(i, j) for i, j in itertools.product(range(3), repeat=2) if replacement or i != j]
    columns = np.array(column_odds) / sum(column_odds)
    for drawn, p in zip(zip(*draws, strict=True), (columns, columns[[0, 2, 1]]), strict=True):
        expected = [trials * p[i] * p[j] / (1 if replacement else 1 - p[i]) for i, j in pairs]
        counts = Counter(drawn)
        assert set(counts) == set(pairs)
        assert chisquare([counts[pair] for pair in pairs], expected).pvalue > 0.001


@pytest.mark.parametrize(
    "settings",
    [{}, {"sampling": "uniform"}, {"sampling": "norm", "smoothing": 1}, {"replacement": True}],
)
def test_all_zero_rows_and_columns_are_never_drawn(settings):
    padded = torch.nn.functional.pad(WEIGHT, (0, 4, 0, 4))
    drawn = [draw(padded, r=3, seed=seed, **settings) for seed in range(20)]
    assert set(np.ravel(drawn)) == {0, 1, 2}


def test_too_few_rows_that_are_not_zero():
    weight = torch.ones(6, 6)
    weight[2:] = 0
    with pytest.raises(ValueError, match="q_proj: rank 4 needs more rows than the 2 that"):
        adapt(one_layer(weight))


def test_a_weight_that_is_not_finite():
    with pytest.raises(ValueError, match="q_proj: the weight holds NaN"):
        adapt(one_layer(torch.full((4, 4), torch.nan)))


@pytest.mark.parametrize("scale", [2**-12, 2**12])
def test_squares_that_half_precision_cannot_hold_do_not_change_the_draw(scale):
    for seed in range(10):
        assert draw((WEIGHT * scale).half(), r=2, seed=seed) == draw(WEIGHT, r=2, seed=seed)


def test_factors_of_a_square_transposed_weight_are_not_swapped():
    layers = adapted_layers(adapt(tiny("gpt2"), target_modules=["attn.c_proj"]))
    for adapted in layers.values():
        inputs_by_outputs = adapted.base_layer.weight
        assert len(set(positions(adapted.curlora_C["default"].T, inputs_by_outputs))) == 4
        assert len(set(positions(adapted.curlora_R["default"], inputs_by_outputs.T))) == 4


def test_a_layers_draw_depends_on_the_seed_and_its_name_alone():
    def attention_after(global_seed, **settings):
        base = tiny()
        attention = base.model.layers[1].self_attn
        attention.v_proj.weight = attention.k_proj.weight
        torch.manual_seed(global_seed)
        np.random.seed(global_seed)
        adapt(base, **settings)
        return attention

    first = attention_after(1)
    alone = attention_after(2, target_modules=["v_proj"], layers_to_transform=[1])
    C = first.v_proj.curlora_C["default"]
    assert_equal(alone.v_proj.curlora_C["default"], C)
    assert not torch.equal(first.k_proj.curlora_C["default"], C)
    assert not torch.equal(attention_after(1, seed=1).v_proj.curlora_C["default"], C)


def test_building_an_adapter_leaves_global_random_state_alone():
    def state():
        return torch.get_rng_state().tolist(), repr(np.random.get_state()), random.getstate()

    base = tiny()
    before = state()
    adapt(base)
    assert state() == before
