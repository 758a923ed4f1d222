"""Each strategy's term against a value that is worked out by hand or by a plain loop."""

import math
from collections import Counter
from dataclasses import replace

import pytest
import torch

from curlora.config import load_experiment
from curlora.config.strategies import STRATEGIES
from curlora.data.inputs import load_inputs
from curlora.data.model_files import find_model
from curlora.experiment.runner.resources import RunResources
from curlora.model.head import Head
from curlora.tasks.base import Row
from curlora.training.step import Batch
from curlora.training.trainer import stage_batches
from tests.support import tiny_network


@pytest.fixture
def setting(experiment, tmp_path):
    """A LoRA learner with heads at zero, and its two tasks."""
    loaded = load_experiment(experiment, methods=["lora"])
    resources = RunResources(find_model(loaded.model, tmp_path), load_inputs(loaded, None), "cpu")
    with resources.learner(loaded.methods[0], seed=0) as learner:
        tasks = resources.tasks(loaded.methods[0]).values()
        for task in tasks:
            task.begin_training(learner)
        yield learner, *tasks


def built_in(name, text=None, **settings):
    spec = STRATEGIES[name]
    return spec.load()(spec.settings(name=name, **settings), text)


def batch_of(learner, task):
    return replace(Batch(task, 0, task.rows[:4]), hidden=task.read(learner, task.rows[:4]))


def fill(learner, value):
    with torch.no_grad():
        for weight in learner.adapter.parameters().values():
            weight.fill_(value)


def constant_head(classes, logits):
    return Head(classes, torch.zeros(len(classes), 32), torch.tensor(logits))


def test_joint_interleaves_each_tasks_batches_for_its_own_epochs(setting):
    learner, mood, thing = setting
    thing.training = thing.training.model_copy(update={"epochs": 3})
    batches = stage_batches(learner, [mood, thing])
    names = [batch.task.name for batch in batches]
    assert Counter(names) == {"mood": 6, "thing": 9}
    assert names != sorted(names)
    seen = Counter(row for batch in batches for row in batch.whole)
    assert seen == dict.fromkeys(mood.rows, 2) | dict.fromkeys(thing.rows, 3)


def test_isolated_scores_each_task_with_its_own_adapter(setting):
    learner, mood, thing = setting
    strategy, last_b = built_in("isolated"), list(learner.adapter.parameters().values())[-1]
    strategy.begin(learner)
    for task, value in ((mood, 1.0), (thing, 2.0)):
        strategy.before_stage(learner, [task], [])
        assert not last_b.any()
        fill(learner, value)
        strategy.after_stage(learner, [task])
    for task, value in ((mood, 1.0), (None, 0.0), (thing, 2.0)):
        with strategy.scoring(learner, task):
            assert (last_b == value).all()
    assert strategy.stored_parameters(learner) == 2 * 2 * 4 * (32 + 96)


def test_replay_is_bounded_and_balanced_and_adds_the_mean_loss(setting):
    learner, mood, thing = setting
    mood.rows = [row for i, row in enumerate(mood.rows) if row.label == 0 or i < 6]  # 12 to 3
    strategy = built_in("replay", weight=3.0, size=12, batch_size=12)
    for task, earlier in ((mood, []), (thing, [mood])):
        strategy.before_stage(learner, [task], earlier)
        strategy.after_stage(learner, [task])
    strategy.before_stage(learner, [], [mood, thing])
    cells = Counter((task.name, row.label) for task, row in strategy.memory)
    assert cells == {("mood", 0): 3, ("mood", 1): 3, **{("thing", c): 2 for c in range(3)}}
    # Heads at zero give each class the same probability.
    expected = 3.0 * (math.log(2) + math.log(3)) / 2
    assert strategy.losses(learner, batch_of(learner, mood))["replay"].item() == pytest.approx(
        expected
    )


def test_ewc_uses_squared_gradients_of_single_rows_and_sums_over_tasks(setting):
    learner, mood, _ = setting
    learner.model.network.requires_grad_(False)
    del learner.heads["thing"]
    head = learner.heads["mood"] = constant_head(mood.classes, [0.0, 0.0])
    strategy = built_in("ewc", weight=10.0, rows=24)
    head.bias.requires_grad_()
    # At p = 1/2 each row's gradient for a bias is +-1/2, so F = 1/4, though their mean is 0.
    strategy.after_stage(learner, [mood])
    # At p = (3/4, 1/4) it is 1/4 for the likely answer and 3/4 for the other, so F = 3/16.
    head.bias.data = torch.tensor([math.log(3), 0.0])
    strategy.after_stage(learner, [mood])
    strategy.before_stage(learner, [mood], [mood])
    head.bias.data = torch.tensor([2.0, -1.0])
    expected = 10 / 2 * (1 / 4 * (2**2 + 1) + 3 / 16 * ((2 - math.log(3)) ** 2 + 1))
    assert strategy.losses(learner, None)["ewc"].item() == pytest.approx(expected)


def test_ewcs_estimate_for_many_answers_is_unbiased(setting):
    learner, mood, _ = setting
    learner.model.network.requires_grad_(False)
    p = torch.tensor([0.5, 0.2, 0.1, 0.1, 0.05, 0.05])
    head = learner.heads["mood"] = constant_head(list("abcdef"), p.log().tolist())
    head.bias.requires_grad_()
    mood.rows = [Row([5])] * 600
    strategy = built_in("ewc", weight=1.0, rows=600)
    strategy.after_stage(learner, [mood])
    torch.testing.assert_close(
        strategy.state["fisher/head.mood.bias"], p * (1 - p), rtol=0.15, atol=0
    )


def test_distill_is_the_softened_divergence_from_the_earlier_heads_outputs(setting):
    learner, mood, thing = setting
    learner.heads["mood"] = constant_head(mood.classes, [2 * math.log(3), 0.0])
    strategy = built_in("distill", weight=5.0, temperature=2.0)
    strategy.before_stage(learner, [thing], [mood])
    assert strategy.losses(learner, batch_of(learner, thing))["distill"].item() == 0
    learner.heads["mood"] = constant_head(mood.classes, [0.0, 0.0])
    expected = 5 * 2**2 * (0.75 * math.log(0.75 / 0.5) + 0.25 * math.log(0.25 / 0.5))
    actual = strategy.losses(learner, batch_of(learner, thing))["distill"].item()
    assert actual == pytest.approx(expected, rel=1e-5)


def test_anchor_is_the_divergence_from_the_base_model(setting):
    learner, mood, _ = setting
    text = "the cat saw a dog"
    strategy = built_in("anchor", weight=2.0, text=text, passages=9, length=5, batch_size=1)
    strategy.begin(learner)
    assert strategy.losses(learner, batch_of(learner, mood))["anchor"].item() == 0
    for weight in learner.adapter.parameters().values():
        weight.data = torch.randn(weight.shape, generator=learner.random()) / 5
    ids = torch.tensor([learner.model.tokenizer.encode(text)])
    base, now = (net(ids).logits[0].softmax(1) for net in (tiny_network(), learner.model.network))
    expected = 2 * (base * (base / now).log()).sum(1).mean()
    actual = strategy.losses(learner, batch_of(learner, mood))["anchor"]
    assert actual.item() == pytest.approx(expected.item(), rel=1e-4)
    assert actual > 0.01


def test_orthogonal_freezes_the_old_lora_and_sums_absolute_overlaps(setting):
    learner, mood, thing = setting
    fill(learner, 0.5)
    old = set(learner.adapter.parameters())
    strategy = built_in("orthogonal", weight=0.5)
    strategy.before_stage(learner, [thing], [mood])
    assert old.isdisjoint(learner.adapter.parameters())
    fill(learner, -0.25)
    # Two layers, each with 4 x 4 entries of 32 x 0.5 x -0.25.
    assert strategy.losses(learner, None)["orthogonal"].item() == 0.5 * 2 * 16 * 4
    layer, x = learner.adapter.layers["transformer.h.0.attn.c_attn"], torch.ones(1, 1, 32)
    update = 4 * 32 * (0.5**2 + 0.25**2)
    torch.testing.assert_close(layer(x), layer.base_layer(x) + update)
