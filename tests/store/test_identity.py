"""A report pools runs as seeds only if nothing but the seed differs."""

import shutil

import pytest

import curlora
from tests.support import run

STRATEGY = "import curlora\nclass Ours(curlora.Strategy):\n    value = {}\n"


def pooled(tmp_path, experiment, change):
    run(experiment, tmp_path / "a")
    change()
    run(experiment, tmp_path / "b", seeds=[1])
    return {
        m.method: m.runs["done"] for m in curlora.compare(tmp_path / "a", tmp_path / "b").methods
    }


@pytest.fixture
def experiment(mixed):
    mixed["training"]["epochs"] = 1
    mixed["tasks"][1]["prompt"] = "{text}:"
    watched = mixed["tasks"][1] | {"name": "watched", "watch": True}
    method = {"name": "m", "adapter": "lora"}
    return mixed | {"methods": [method], "tasks": [*mixed["tasks"][1:], watched]}


def test_other_seeds_are_pooled(experiment, tmp_path):
    assert pooled(tmp_path, experiment, lambda: None) == {"m": 2}


@pytest.mark.parametrize(
    ("task", "change"),
    [(0, {"prompt": "{text}?"}), (1, {"max_new_tokens": 1}), (2, {"prompt": "{text}?"})],
)
def test_another_prompt_or_way_of_scoring_is_not(experiment, tmp_path, task, change):
    found = pooled(tmp_path, experiment, lambda: experiment["tasks"][task].update(change))
    assert found == {"a/m": 1, "b/m": 1}


def test_a_quantised_model_is_not(experiment, tmp_path):
    model = {"name": experiment["model"], "quantize": "4bit"}
    found = pooled(tmp_path, experiment, lambda: experiment.update(model=model))
    assert found == {"a/m": 1, "b/m": 1}


def test_an_edited_strategy_is_not(experiment, tmp_path):
    (file := tmp_path / "ours.py").write_text(STRATEGY.format(1))
    experiment["methods"][0]["strategy"] = f"{file}:Ours"
    found = pooled(tmp_path, experiment, lambda: file.write_text(STRATEGY.format(2)))
    assert found == {"a/m": 1, "b/m": 1}


def test_other_weights_in_a_start_of_the_same_name_are_not(experiment, tmp_path):
    run(experiment, tmp_path / "earlier")
    start = curlora.export_model(tmp_path / "earlier", tmp_path / "start", stage=1)
    experiment["methods"][0]["start_from"] = start

    def replace_start():
        shutil.rmtree(start)
        curlora.export_model(tmp_path / "earlier", start, stage=2)

    assert pooled(tmp_path, experiment, replace_start) == {"a/m": 1, "b/m": 1}
