"""`split_by_class`, accuracy over all classes seen, and `refit_heads`."""

import json
from pathlib import Path

import pytest

import curlora
from curlora.config import load_experiment
from curlora.data.inputs import load_inputs
from curlora.experiment.analysis.refit import advice, loss_parts
from curlora.experiment.analysis.study import Study
from curlora.store.folder import RunFolder
from tests.encoders.helpers import seven_classes
from tests.support import (
    SHARED_DATA,
    records,
    run,
    save_tiny_encoder,
    task_rows,
    write_rows,
    write_task,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def steps(experiment, tmp_path):
    return experiment | {
        "tasks": [seven_classes(tmp_path) | {"split_by_class": 3}],
        "perplexity": None,
    }


def tasks_of(experiment, data_dir=None):
    return list(load_inputs(load_experiment(experiment), data_dir).tasks.values())


def test_each_class_is_in_one_step_with_all_its_rows(steps):
    tasks = tasks_of(steps | {"dev": 14})
    assert [(t.name, t.task.head_name, len(t.classes)) for t in tasks] == [
        ("all-1", "all", 3),
        ("all-2", "all", 5),
        ("all-3", "all", 7),
    ]
    for task, before in zip(tasks, [[], *(task.classes for task in tasks)], strict=False):
        own = sorted(set(task.classes) - set(before))
        counts = [split.counts for split in (task.train, task.dev, task.eval)]
        assert counts == [dict.fromkeys(own, rows) for rows in (18, 2, 6)]
    assert tasks_of(steps | {"data_seed": 1})[0].classes != tasks[0].classes


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"tasks.all.split_by_class": 7}, "there are 7 classes"),
        ({"tasks.all.format": "label_words"}, "split_by_class`: has no effect"),
        ({"methods.lora.strategy": "isolated"}, "share a head"),
    ],
)
def test_mistakes(steps, tmp_path, overrides, message):
    with pytest.raises(curlora.InputError, match=message):
        run(steps, tmp_path / "out", overrides=overrides)


def test_a_step_cannot_take_another_tasks_name(steps):
    steps["tasks"].append({"name": "all-2", "train": "other.csv"})
    with pytest.raises(curlora.InputError, match='"all-2" is there twice'):
        load_experiment(steps)


def test_accuracy_is_over_the_rows_of_all_steps_so_far(steps, tmp_path, cli):
    results = run(steps, out := tmp_path / "out", methods=["lora-4", "lora-4+joint", "probe"])
    rows = results.predictions().query("method == 'lora-4'")
    found = results.methods[0].classes_seen
    assert [each.classes for each in found] == [3, 5, 7]
    assert [each.accuracy.value for each in found] == pytest.approx(
        [*rows.groupby("stage").score.mean()]
    )
    printed = cli("report", out).out
    assert "Accuracy of all over all classes seen" in printed
    assert f"It ends at {found[-1].accuracy.value:.3f} accuracy over all 7 classes" in printed
    assert (
        "--method ridge" in printed and "all: all classes seen" in (out / "report.html").read_text()
    )
    assert not curlora.gate(out, method="lora-4", max_drop=0.02).passed


def test_a_watched_task_with_other_classes_makes_no_head_gain_any(experiment, tmp_path, cli):
    rows = task_rows("mood", 12)
    some = write_rows(tmp_path / "some.jsonl", [r for r in rows if r["label"] == rows[0]["label"]])
    watched = {"name": "some", "watch": True, "head": "mood", "eval": str(some)}
    tasks = [write_task(tmp_path, "mood"), watched]
    results = run(experiment | {"tasks": tasks, "perplexity": None}, out := tmp_path / "out")
    assert [each.task for each in results.methods[0].scores] == ["mood", "some"]
    assert results.methods[0].classes_seen == []
    assert "over all" not in cli("report", out).out


def test_one_new_class_at_a_time(steps, tmp_path):
    overrides = {"tasks.all.split_by_class": 6}
    results = run(steps, tmp_path / "out", methods=["probe", "lora-4+replay"], overrides=overrides)
    assert [each.status for each in results.runs] == ["done", "done"]


def test_the_saved_experiment_resumes_without_its_files(steps, tmp_path, trained_stages):
    first = run(steps, out := tmp_path / "out")
    Path(steps["tasks"][0]["train"]).unlink()
    assert run(out / "experiment.yaml", out).runs == first.runs and len(trained_stages) == 3
    assert len(curlora.predict(out, ["a cat"], stage="all-2")[0].probabilities) == 5


def test_a_frozen_model_loses_only_in_its_head(steps, tmp_path, cli, trained_stages):
    # With small weights, the mean of the states is a bag of words, which has the cues.
    model = save_tiny_encoder(tmp_path / "model", initializer_range=0.02)
    steps |= {"model": {"name": str(model), "pooling": "mean"}, "methods": ["probe"]}
    plain = run(steps, out := tmp_path / "out")
    results = run(steps | {"refit_heads": True}, out)
    assert len(trained_stages) == 3 and results.runs[0].scores == plain.runs[0].scores
    *each, mean = results.methods[0].loss_parts
    assert [parts.task for parts in each] == ["all-1", "all-2"]
    assert mean.model.value == 0 and mean.head.value == mean.with_new_head.value > 0.3
    codes = {finding.code for finding in results.findings}
    assert "head-forgot" in codes and "model-forgot" not in codes
    assert "The head or the model?" in cli("report", out).out


def test_a_new_head_sees_each_stages_features(experiment, tmp_path):
    run(experiment | {"refit_heads": True}, out := tmp_path / "out")
    first, second = (stage.refit["mood"] for stage in records(out)["lora-4"].stages)
    assert abs(first.probabilities - second.probabilities).max() > 0.01

    study = Study(stored := RunFolder(out).read())
    for stage, own, new in zip(stored.runs[0].stages, (12, 0), (12, 1), strict=True):
        for rows, right in ((stage.predictions["mood"], own), (stage.refit["mood"], new)):
            vars(rows)["scores"] = (rows.scores * 0 + range(12) < right) * 1.0
    parts = loss_parts(Study(stored).runs, study.manifest.tasks)
    found = [getattr(parts[0], name).value for name in ("lost", "head", "model")]
    assert found == pytest.approx([1, 1 / 12, 11 / 12])
    assert [finding.code for finding in advice("lora", parts)] == ["model-forgot"]


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("name", "steps", "train", "test"),
    [("banking77", 7, 10003, 3080), ("clinc150", 10, 15250, 5500)],
)
def test_the_presets_read_every_row(name, steps, train, test):
    tasks = tasks_of(name, SHARED_DATA)
    assert len(tasks) == steps
    assert (sum(len(t.train) for t in tasks), sum(len(t.eval) for t in tasks)) == (train, test)
    names = json.loads((SHARED_DATA / name / "labels.json").read_text())
    assert list(tasks[0].task.labels.values()) == names and set(tasks[-1].classes) == set(names)


def test_a_file_is_read_once_for_all_its_steps(experiment, monkeypatch):
    from curlora.config import load_experiment
    from curlora.data import tasks
    from curlora.data.inputs import load_inputs

    opened, open_source = [], tasks.open_source

    def noted(source, *arguments):
        opened.append(source.path.name)
        return open_source(source, *arguments)

    monkeypatch.setattr(tasks, "open_source", noted)
    experiment["tasks"] = [experiment["tasks"][1] | {"split_by_class": 2}]
    assert len(load_inputs(load_experiment(experiment), None).tasks) == 2
    assert opened == ["thing-train.jsonl", "thing-eval.jsonl"]
