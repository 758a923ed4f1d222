"""Every kind of folder that release 89ee8d9 wrote opens whole, and resumes without retraining."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import curlora
from curlora.checkpoints.snapshots import Snapshot
from curlora.repair.results import Repair
from tests.released import fine_tunes
from tests.released.experiments import run_all, stored_keys
from tests.support import task_rows, write_rows

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

RELEASE = Path(__file__).parent / "89ee8d9"
FOLDERS = [
    "runs/diff-ruined",
    "runs/diff-later-classifier",
    "trainer/forgetting",
    "runs/months",
    "scored",
]


@pytest.fixture(autouse=True)
def _in_its_project(tmp_path, monkeypatch):
    shutil.unpack_archive(RELEASE / "folders.tar.xz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("released_user_code", None)


def stored_results(folder):
    return json.loads(Path(folder, "results.json").read_text())


def assert_holds(now, then, tolerance=1e-9):
    """Everything in `then` is in `now`, which may have more keys."""
    if isinstance(then, dict):
        for key, value in then.items():
            assert_holds(now[key], value, tolerance)
    elif isinstance(then, list):
        for ours, theirs in zip(now, then, strict=True):
            assert_holds(ours, theirs, tolerance)
    elif isinstance(then, float):
        assert now == pytest.approx(then, rel=tolerance, abs=tolerance)
    else:
        assert now == then


@pytest.mark.parametrize("folder", FOLDERS)
def test_its_records_give_the_results_that_it_stored(cli, folder):
    then = stored_results(folder)
    assert cli("report", folder).code == 0  # which replaces its own two files
    now = stored_results(folder)
    for runs in (now["runs"], then["runs"]):  # `score` numbers the runs as it stores them
        for run in runs:
            del run["id"]
    if then["diff"] is None:
        del then["diff"]
    else:  # CHANGELOG.md lists the keys of an experiment that a diff no longer has
        del then["comparisons"], then["picks"], then["runs"][0]["metrics"]
        then["methods"] = [{key: then["methods"][0][key] for key in ("method", "runs", "scores")}]
    assert_holds(now, then)


def test_its_experiments_resume_with_the_same_keys_and_no_work(trained_stages):
    run_all()
    assert stored_keys(Path("out")) == json.loads((RELEASE / "keys.json").read_text())
    assert trained_stages == []


def test_its_diff_is_run_again_in_its_own_folder():
    [then] = stored_results("runs/diff-ruined")["diff"]["models"]
    found = fine_tunes.diff()
    assert (found.folder, found.models[0].status) == (Path("runs/diff-ruined"), "broken")
    assert_holds(found.models[0].drift[0].kl.model_dump(), then["drift"][0]["kl"], 1e-3)
    assert not curlora.gate("runs/diff-ruined", max_drift=99).passed


def test_its_watch_resumes_in_a_folder_that_is_not_uploaded():
    then = stored_results("trainer/forgetting")["diff"]["models"]
    fine_tunes.watch(steps=4, resume=True)
    now = stored_results("trainer/_forgetting")["diff"]["models"]
    assert [model["name"] for model in now] == ["step-0", "checkpoint-2", "checkpoint-4"]
    assert_holds(now[:2], then)
    assert [file.name for file in Path("trainer/forgetting").rglob("*")] == [".lock"]


def test_its_repair_opens_and_has_the_drift_that_it_had():
    then = Repair.model_validate_json(Path("repaired/repair.json").read_text())
    [model] = curlora.diff("repaired", progress=False).models
    assert then.mended and then.after.status == "intact" and model.status != "broken"
    for topic, drift in then.after.drift[0].by_topic.items():  # more topics are asked now
        assert model.drift[0].by_topic[topic].value == pytest.approx(drift.value, rel=1e-2)


def test_its_ridge_classifier_takes_another_month(cli, trained_stages):
    [then] = stored_results("runs/months")["runs"]
    Path("february.jsonl").unlink()
    fine_tunes.write_month("march")
    assert cli("add", "months.yaml", "march.jsonl").code == 0
    assert trained_stages == ["ridge-seed0/stage-3"]
    [now] = curlora.load_results("runs/months").runs
    assert [scores[:2] for scores in now.scores[:2]] == then["scores"]
    assert len(curlora.predict("runs/months", ["a cat"])[0].probabilities) == 7


def test_its_ridge_classifier_can_be_amended(cli):
    def amend(*options):
        return cli("amend", "runs/months", *options)

    def sums():
        file = Path("runs/months/runs/ridge-seed0/stage-2/weights.safetensors")
        [head] = Snapshot.read(file).heads().values()
        return dict(zip(head.classes, head.sums.counts.tolist(), strict=True))

    before = sums()
    write_rows(Path("old.jsonl"), task_rows("mood", 40))
    assert "it cannot be known" in amend("--remove", "old.jsonl").err  # January's file is gone
    write_rows(
        Path("tools.jsonl"), [row for row in task_rows("thing", 40) if row["label"] == "tool"]
    )
    assert amend("--remove", "tools.jsonl", "--rename", "bad=good", "--retire", "food").code == 0
    expected = {"good": before["bad"] + before["good"]}
    assert sums() == expected | {name: before[name] for name in ("animal", "food")}
    Path("february.jsonl").unlink()
    fine_tunes.write_month("march")
    assert cli("add", "months.yaml", "march.jsonl").code == 0
    [row] = curlora.predict("runs/months", ["a cat"])
    assert row.probabilities.keys() == {"good", "animal", "big", "small"}


def test_its_score_and_its_comparison_can_be_written_again(cli):
    assert cli("score", "predictions.csv", "--out", "scored").code == 0
    assert cli("report", "runs/months", "--out", "comparison").code == 0
