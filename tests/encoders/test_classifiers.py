"""A user's own classifier: going on from it, comparing two, and adding next month's file."""

import json

import numpy as np
import pytest
from transformers import AutoModelForSequenceClassification

import curlora
from curlora.config import load_experiment
from curlora.diff.compare import compare
from curlora.diff.measurement import Measurement
from curlora.store.diff_records import RULES, DiffInfo
from curlora.store.manifest import SplitInfo, TaskInfo
from curlora.store.measurements import Predictions
from tests.encoders.helpers import assert_alike, ours, piped
from tests.support import records, run, save_tiny_encoder, task_rows, write_rows


def classifier(folder, *names, **changes):
    labels = {"id2label": dict(enumerate(names))} if names else {}
    return save_tiny_encoder(folder, "distilbert", "ForSequenceClassification", **labels, **changes)


@pytest.fixture
def going_on(experiment, tmp_path):
    """A classifier of moods, which is to learn things too."""
    mood, thing = experiment["tasks"]
    old = {"name": "old", "watch": True, "eval": mood["eval"], "head": "thing"}
    model = str(classifier(tmp_path / "model", "GOOD", "BAD"))
    return experiment | {"model": model, "tasks": [thing, old], "perplexity": None}


def test_a_run_starts_with_the_classifiers_own_answers(going_on, tmp_path):
    results = run(going_on, tmp_path / "out")
    found = records(tmp_path / "out")["lora-4"]
    expected = piped(going_on["model"], [row["text"] for row in task_rows("mood", 12, seed=1)])
    first = found.initial.predictions["old"]
    assert first.probabilities[:, 0] == pytest.approx([row["GOOD"] for row in expected], abs=1e-5)
    assert found.stages[0].predictions["old"].classes == ["GOOD", "BAD", "animal", "food", "tool"]
    assert [each.classes for each in results.methods[0].classes_seen] == [5]
    assert "class-never-trained" not in {finding.code for finding in results.findings}


def test_training_goes_on_from_its_weights(going_on, tmp_path):
    run(going_on, tmp_path / "out", overrides={"training.head_learning_rate": 1e-9})
    folder = curlora.export_model(tmp_path / "out", format="merged")
    before, after = map(
        AutoModelForSequenceClassification.from_pretrained, (going_on["model"], folder)
    )
    assert after.classifier.weight[:2].allclose(before.classifier.weight, atol=1e-6)


@pytest.mark.parametrize("adapter", ["ridge", "probe"])
@pytest.mark.parametrize("command", ["run", "check"])
def test_a_method_that_would_drop_its_classes_is_refused(
    going_on, tmp_path, cli, experiment_file, adapter, command
):
    file = experiment_file(going_on | {"methods": ["lora", adapter]})
    said = cli(command, file, *(["--out", tmp_path / "out"] if command == "run" else []))
    assert said.code == 2 and not (tmp_path / "out").exists()
    for part in (f"{adapter}: would replace", "GOOD", "`lora`", "model.new_head"):
        assert part in " ".join(said.err.split())


def test_with_rows_of_its_classes_a_fitted_head_is_allowed(going_on, experiment, tmp_path):
    going_on["model"] = str(classifier(tmp_path / "moods", "good", "bad"))
    going_on |= {"tasks": experiment["tasks"][:1], "methods": ["probe"]}
    assert run(going_on, tmp_path / "out").runs[0].status == "done"


def test_a_stored_method_that_dropped_its_classes_resumes_and_is_not_recommended(
    going_on, tmp_path, cli, monkeypatch, trained_stages
):
    going_on |= {"tasks": going_on["tasks"][:1], "methods": [{"adapter": "ridge", "features": 32}]}
    with monkeypatch.context() as released:
        released.setattr("curlora.experiment.api.prepare.refuse_dropped_classes", lambda *_: None)
        run(going_on, tmp_path / "out")
    with pytest.raises(curlora.InputError, match="probe: would replace"):
        run(going_on, tmp_path / "out", methods=["probe"])
    found = {f.code: f.message for f in run(going_on, tmp_path / "out", seeds=[0, 1]).findings}
    assert trained_stages == ["ridge-seed0/stage-1", "ridge-seed1/stage-1"]
    assert all("GOOD" in found[f"old-classes-{how}"] for how in ("dropped", "unwatched"))
    assert "curlora export" not in cli("report", tmp_path / "out").out


def test_an_export_with_mean_pooling_goes_on_without_its_averaging_layer(experiment, tmp_path):
    run(experiment, tmp_path / "first", overrides={"model.pooling": "mean"})
    export = curlora.export_model(tmp_path / "first", format="merged")
    experiment |= {"model": str(export), "tasks": experiment["tasks"][1:], "methods": ["full"]}
    run(experiment, out := tmp_path / "second")
    before, after = records(tmp_path / "first")["lora-4"].stages[1], records(out)["full"].initial
    expected = before.predictions["thing"].probabilities
    assert after.predictions["thing"].probabilities == pytest.approx(expected, abs=1e-5)
    again = curlora.export_model(out, format="merged")
    assert json.loads((again / "config.json").read_text())["num_hidden_layers"] == 3
    assert_alike(ours(out), piped(str(again)))


def test_a_new_head_leaves_its_classes_out(going_on, tmp_path):
    going_on |= {
        "model": {"name": going_on["model"], "new_head": True},
        "tasks": going_on["tasks"][:1],
    }
    run(going_on, tmp_path / "out")
    assert [*curlora.predict(tmp_path / "out", ["cat"])[0].probabilities] == [
        "animal",
        "food",
        "tool",
    ]


def test_numbers_are_never_taken_for_new_classes(going_on, tmp_path):
    rows = [row | {"label": int(row["label"] == "bad")} for row in task_rows("mood", 20)]
    going_on["tasks"] = [{"name": "n", "train": str(write_rows(tmp_path / "n.jsonl", rows))}]
    with pytest.raises(curlora.InputError, match="cannot be matched"):
        run(going_on, tmp_path / "out")
    run(going_on, tmp_path / "out", model=classifier(tmp_path / "unnamed"))
    assert [*curlora.predict(tmp_path / "out", ["cat"])[0].probabilities] == ["0", "1"]


def test_a_head_of_another_kind_is_refused(going_on, tmp_path):
    model = classifier(tmp_path / "several", problem_type="multi_label_classification")
    with pytest.raises(curlora.InputError, match=r"several labels to a row. Set `model.new_head"):
        run(going_on, tmp_path / "out", model=model)


def always(folder, answer, *names):
    """Save a classifier that gives one answer to everything."""
    model = AutoModelForSequenceClassification.from_pretrained(classifier(folder, *names))
    model.classifier.bias.data[names.index(answer)] = 100
    model.save_pretrained(folder)
    return folder


def test_diff_compares_two_classifiers_by_the_names_of_their_classes(cli, tmp_path):
    base = always(tmp_path / "base", "Animal", "Animal", "Food")
    tuned = always(tmp_path / "tuned", "tool", "tool", "food", "animal")
    rows = write_rows(tmp_path / "rows.jsonl", task_rows("thing", 60))
    [model] = curlora.diff(tuned, base, rows, out=tmp_path / "out", progress=False).models
    assert [(c.name, c.base, c.tuned, c.verdict, c.went_to) for c in model.classes] == [
        ("animal", 1, 0, "lower", {"tool": 20}),
        ("food", 0, 0, "not detectable", {}),
        ("tool", 0, 1, "higher", {}),
    ]
    assert model.status == "broken" and model.tasks[0].change.value == 0
    printed = cli("report", tmp_path / "out").out
    assert 'tuned is broken: it fell on the class "animal".' in printed and "tool (20)" in printed
    assert cli("gate", tmp_path / "out", "--max-class-drop", 0.1).code == 3
    tools = write_rows(tmp_path / "tools.jsonl", task_rows("thing", 60)[2::3])
    [job] = curlora.diff(tuned, base, tools, out=tmp_path / "out", progress=False).models[0].tasks
    assert (job.base, job.tuned, job.rows) == (0, 1, 20)
    assert "--base" in cli("diff", tuned, "--task", rows, "--out", tmp_path / "other").err


def test_classes_that_have_changed_places_are_named():
    def labelled(answers):
        gold = ["a", "b", "c"] * 20
        scores = np.array([answers[label] == label for label in gold], dtype=float)
        ids = list(map(str, range(60)))
        rows = Predictions(ids, [answers[label] for label in gold], gold, scores, classes=[*"abc"])
        info = DiffInfo(base="old", kinds={"t": "task"}, of_classifiers=True, rules=RULES)
        split = SplitInfo(rows=60, classes={}, digest="")
        return Measurement(
            info, [TaskInfo(name="t", classes=[*"abc"], train=None, eval=split)], {"t": rows}
        )

    base = labelled({"a": "a", "b": "b", "c": "c"})
    swapped, merged = labelled({"a": "b", "b": "a", "c": "c"}), labelled(dict.fromkeys("abc", "c"))
    [finding] = compare(base, {"swapped": swapped, "merged": merged}).findings
    assert (finding.model, finding.code) == ("swapped", "labels-swapped")
    assert '"a" to "b" and "b" to "a"' in finding.message


def test_diff_of_an_exported_adapter_gives_the_runs_scores(going_on, tmp_path):
    [result] = run(going_on, tmp_path / "out").runs
    files = [task["eval"] for task in going_on["tasks"]]
    adapter = curlora.export_model(tmp_path / "out")
    found = curlora.diff(adapter, going_on["model"], files, out=tmp_path / "diff", progress=False)
    assert [job.tuned for job in found.models[0].tasks] == result.scores[-1]
    assert found.models[0].tasks[1].base == result.initial_scores[1]


def month(folder, name, task):
    rows = [{"message": row["text"], "kind": row["label"]} for row in task_rows(task, 30)]
    return write_rows(folder / f"{name}.jsonl", rows)


FIRST = "{name: jan, train: jan.jsonl, text: message, label: kind}"
LAYOUTS = [
    "tasks:\n  - name: jan\n    train: jan.jsonl\n    text: message\n    label: kind  # kept\n",
    f"tasks:\n- {FIRST}\n\n# kept\n",
    f"tasks: [{FIRST}, ]  # kept\n",
    f"tasks: {FIRST}  # kept\n",
    "tasks:\n  name: jan\n  train: jan.jsonl\n  text: message\n  label: kind\n# kept\n",
]


@pytest.fixture
def january(tmp_path, bert, monkeypatch):
    def write(tasks=LAYOUTS[0]):
        rest = (
            "methods: {adapter: ridge, features: 32}\ntraining: {max_length: 32}\nperplexity: null"
        )
        (path := tmp_path / "monthly.yaml").write_text(f"model: {bert}\n{tasks}{rest}")
        return path

    monkeypatch.chdir(tmp_path)
    month(tmp_path, "jan", "mood")
    return write


@pytest.mark.parametrize("layout", LAYOUTS)
def test_add_trains_only_the_new_file_on_the_same_head(
    cli, january, tmp_path, trained_stages, layout
):
    assert cli("run", path := january(layout)).code == 0
    (tmp_path / "jan.jsonl").unlink()
    for _ in range(2):  # as after a stop
        assert cli("add", path, month(tmp_path, "feb", "thing")).code == 0
    assert trained_stages == ["ridge-seed0/stage-1", "ridge-seed0/stage-2"]
    assert len(curlora.predict("runs/monthly", ["cat"])[0].probabilities) == 5
    assert "# kept" in path.read_text() and len(load_experiment(path).tasks) == 2


def test_add_to_a_run_folder(cli, january, tmp_path, trained_stages):
    cli("run", january(), "--out", "elsewhere")
    assert cli("add", "elsewhere", month(tmp_path, "feb", "thing").name).code == 0
    other = write_rows(tmp_path / "other.jsonl", task_rows("size", 30))
    refused = cli("add", "elsewhere", other)
    assert refused.code == 2 and "--head jan" in refused.err and len(trained_stages) == 2
    assert 'Did you mean "jan"' in cli("add", "elsewhere", other, "--head", "jann").err
    assert cli("add", "elsewhere", other, "--head", "other").code == 0
    assert cli("add", "elsewhere", month(tmp_path, "mar", "size")).code == 0
    heads = [task.head_name for task in load_experiment("elsewhere/experiment.yaml").tasks]
    assert heads == ["jan", "jan", "other", "jan"] and len(trained_stages) == 4
    behind = cli("run", "monthly.yaml", "--out", "elsewhere").err
    assert "learned from feb, other, mar. To keep it, run elsewhere/experiment.yaml" in behind


def test_add_hands_on_the_names_the_filter_and_the_way_of_reading(cli, january, tmp_path):
    for name, values in (("jan", "01"), ("feb", "23"), ("mar", "04")):
        rows = enumerate(task_rows("mood", 40))
        lines = (f"{row['text']};{values[n % 2]};{'ok' if n < 30 else 'spam'}\n" for n, row in rows)
        (tmp_path / f"{name}.csv").write_text("".join(lines))
    source = "{path: jan.csv, columns: [text, label, status], where: {status: ok}}"
    path = january(f"tasks: {{name: jan, train: {source}, labels: [good, bad]}}\n")
    assert [cli("add", path, f"{name}.csv").code for name in ("feb", "mar")] == [0, 0]
    last = json.loads((tmp_path / "runs/monthly/manifest.json").read_text())["tasks"][-1]
    assert last["classes"] == ["good", "bad", "2", "3", "4"]
    assert last["train"]["rows"] + last["eval"]["rows"] == 30


@pytest.mark.parametrize("key", ["refit_heads: true", "orders: all"])
def test_what_cannot_go_on_is_named_and_nothing_is_added(cli, january, tmp_path, key):
    cli("run", path := january(f"{key}\n{LAYOUTS[0]}"))
    (tmp_path / "jan.jsonl").unlink()
    found = cli("add", path, month(tmp_path, "feb", "thing"))
    assert found.code == 2 and f"`{key.partition(':')[0]}`" in found.err
    assert "feb" not in path.read_text()


def test_a_bad_file_leaves_the_experiment_as_it_was(cli, january, tmp_path):
    before = (path := january()).read_bytes()
    (bad := tmp_path / "feb.jsonl").write_text(json.dumps({"message": "cat", "kind": "animal"}))
    found = cli("add", path, bad)
    assert found.code == 2 and "Nothing was added" in found.err and path.read_bytes() == before


def test_init_writes_what_runs_on_a_classifier(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = month(tmp_path, "feb", "thing"), month(tmp_path, "old-test", "mood")
    assert cli("init", *files, "--model", classifier(tmp_path / "model", "good", "bad")).code == 0
    [found] = run("experiment.yaml", "out", methods=["lora"]).runs
    assert found.tasks == ["feb", "old"] and found.initial_scores[1] is not None
