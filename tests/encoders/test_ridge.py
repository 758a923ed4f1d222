import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

from curlora.checkpoints.snapshots import Snapshot
from curlora.model.encoder import Encoder
from curlora.model.ridge import RidgeHead
from tests.encoders.helpers import assert_alike, ours, seven_classes
from tests.support import observations, run

CLASSES = list("abcd")


def sample(rows=120):
    random = torch.Generator().manual_seed(0)
    numbers = torch.randint(4, (rows,), generator=random)
    states = torch.randn(4, 12, generator=random)[numbers] + 2 * torch.randn(
        rows, 12, generator=random
    )
    return states + 3, [CLASSES[number] for number in numbers]


def empty(features):
    return RidgeHead.empty(12, features, torch.Generator().manual_seed(1))


@pytest.mark.parametrize(("features", "rows"), [(0, 120), (40, 120), (200, 30)])
def test_it_is_scikit_learns_ridge_with_the_best_penalty(features, rows):
    states, labels = sample(rows)
    head = empty(features).add(states, labels, CLASSES, range(len(labels)))
    head.solve()
    x = (states if not features else (states @ head.projection.T).relu()).double().numpy()
    y, centred = np.array(labels)[:, None] == np.array(CLASSES), x - x.mean(0)

    def criterion(penalty):
        hat = centred @ np.linalg.solve(
            centred.T @ centred + penalty * np.eye(x.shape[1]), centred.T
        )
        freedom = rows - 1 - 1.4 * np.trace(hat)
        errors = np.square(y - Ridge(penalty).fit(x, y).predict(x)).sum()
        return errors / freedom**2 if freedom > 0 else np.inf

    best = min(np.logspace(-7, 2, 37) * np.square(centred).sum(0).mean(), key=criterion)
    expected = (2 + 3 * np.log(4)) * Ridge(best).fit(x, y).predict(x) / np.sqrt(4 * y.mean(0))
    np.testing.assert_allclose(head(states), expected, atol=1e-3)


def test_any_order_and_saving_give_the_head_of_all_rows():
    states, labels = sample()
    whole, steps = empty(40).add(states, labels, CLASSES, range(len(labels))), empty(40)
    for name in "cadb":
        own = [row for row, label in enumerate(labels) if label == name]
        steps = steps.add(states[own], [name] * len(own), [name], own)
        steps.solve()
        steps = RidgeHead.from_state(steps.classes, steps.state())
    whole.solve()
    torch.testing.assert_close(steps(states)[:, [1, 3, 0, 2]], whole(states))


def test_rows_that_come_again_do_not_weaken_the_penalty():
    states, labels = sample(60)
    once = empty(80).add(states, labels, CLASSES, range(60))
    twice = once.add(states, labels, CLASSES, range(60))
    assert once.solve() == pytest.approx(twice.solve())
    torch.testing.assert_close(once.weight, twice.weight)


def test_a_class_without_rows_is_never_the_answer():
    states, labels = sample(3)
    head = empty(40).add(states, labels, ["none", *CLASSES], range(3))
    head.solve()
    assert head(100 * torch.randn(50, 12)).argmax(1).min() > 0


@pytest.fixture
def steps(experiment, tmp_path):
    tasks = [seven_classes(tmp_path) | {"split_by_class": 3}]
    methods = [{"adapter": "ridge", "features": 64}]
    return experiment | {"tasks": tasks, "methods": methods, "perplexity": None}


@pytest.mark.parametrize("is_decoder", [False, True])
def test_every_order_of_a_run_ends_at_the_joint_head(steps, tmp_path, tiny_model, is_decoder):
    steps |= {"model": str(tiny_model)} if is_decoder else {}
    run(steps | {"orders": 3}, tmp_path / "steps")
    run(steps | {"tasks": [seven_classes(tmp_path)]}, tmp_path / "whole")
    for order in range(3):
        assert_alike(ours(tmp_path / "whole"), ours(tmp_path / "steps", order=order))


def test_each_row_is_encoded_once_and_none_is_kept(steps, tmp_path, monkeypatch):
    counts, features = [], Encoder.features
    monkeypatch.setattr(
        Encoder, "features", lambda m, rows: counts.append(len(rows)) or features(m, rows)
    )
    run(steps, tmp_path / "out")
    assert sum(counts) == 7 * (20 + 6)
    saved = Snapshot.read(tmp_path / "out/runs/ridge-seed0/stage-3/weights.safetensors").tensors
    assert {key.removeprefix("head/0/"): tuple(value.shape) for key, value in saved.items()} == {
        **{"weight": (7, 64), "bias": (7,), "projection": (64, 32)},
        **{"gram": (64 * 65 // 2,), "by_class": (7, 64), "counts": (7,), "buckets": (65536,)},
        "rows": (7 * 20, 2),  # a hash and a class
    }


@pytest.mark.parametrize("method", [{"adapter": "ridge", "features": 64}, {"adapter": "curlora"}])
def test_a_run_goes_on_exactly_without_the_earlier_rows(
    experiment, tmp_path, method, trained_stages
):
    tasks = [task | {"head": "one"} for task in experiment["tasks"]]
    experiment |= {"tasks": tasks, "methods": [method]}
    run(experiment, tmp_path / "whole")
    run(experiment | {"tasks": tasks[:1]}, tmp_path / "parts")
    (tmp_path / "mood-train.jsonl").unlink()
    run(experiment, tmp_path / "parts")
    whole, parts = observations(tmp_path / "whole"), observations(tmp_path / "parts")
    assert len(trained_stages) == 4 and whole == {name: parts[name] for name in whole}
