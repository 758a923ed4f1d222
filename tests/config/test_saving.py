"""The experiment that a run folder keeps runs the same methods again."""

import pytest

from curlora.config import load_experiment
from curlora.config.saving import as_yaml

RATES = {"sweep": [1e-3, 1e-2]}
TWO_LORAS = [{"adapter": "lora", "alpha": alpha} for alpha in (1, 2)]


def saved(tmp_path, experiment):
    (file := tmp_path / "experiment.yaml").write_text(as_yaml(experiment, tmp_path, "abc"))
    return file


def described(experiment):
    return [(m.name, m.family, m.swept, m.settings()) for m in experiment.methods]


@pytest.mark.parametrize(
    ("values", "selected", "names"),
    [
        ({}, ["lora"], ["lora-16"]),
        ({}, ["curlora-8+replay", "frozen"], ["frozen", "curlora-8+replay"]),
        ({"methods": TWO_LORAS}, ["lora-16 alpha=2"], ["lora-16 alpha=2"]),
        ({"training": {"learning_rate": RATES}}, ["lora-16 lr=0.01"], ["lora-16 lr=0.01"]),
        (
            {"methods": [each | {"learning_rate": RATES} for each in TWO_LORAS]},
            ["lora-16 alpha=1"],
            ["lora-16 lr=0.001 alpha=1", "lora-16 lr=0.01 alpha=1"],
        ),
        (
            {
                "training": {"warmup_steps": 1},
                "methods": ["full", {"adapter": "lora", "schedule": "constant"}],
            },
            ["lora"],
            ["lora-16"],
        ),
    ],
)
def test_a_selection_of_methods_is_kept_with_their_names(tmp_path, values, selected, names):
    first = load_experiment({"model": "m", "tasks": ["mrpc"]} | values, methods=selected)
    again = load_experiment(saved(tmp_path, first))
    assert [method.name for method in again.methods] == names
    assert described(again) == described(first)
    assert described(load_experiment(saved(tmp_path, again))) == described(first)


def test_the_other_methods_are_left_out_where_no_name_depends_on_them(tmp_path):
    text = saved(tmp_path, load_experiment("quick", methods=["curlora"])).read_text()
    assert "curlora" in text
    assert "probe" not in text and "only" not in text


def test_the_command_line_replaces_only():
    values = {"model": "m", "tasks": ["mrpc"], "only": "lora"}
    assert [method.name for method in load_experiment(values).methods] == ["lora-16"]
    assert [m.name for m in load_experiment(values, methods=["probe"]).methods] == ["probe"]


def test_what_the_command_line_overruled_stays_overruled(tmp_path):
    tasks = [{"name": "mrpc", "training": {"epochs": 7}}, "sst2"]
    values = {"model": "m", "methods": ["full", "lora"], "tasks": tasks}
    again = load_experiment(
        saved(tmp_path, load_experiment(values, overrides={"methods.lora.epochs": 4}))
    )
    assert [[each.epochs for each in m.training.values()] for m in again.methods] == [
        [7, 3],
        [4, 4],
    ]
