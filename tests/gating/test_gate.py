"""The gate, on folders whose every score is set by hand."""

import numpy as np
import pytest

import curlora
from curlora.store import files
from curlora.store.files import write_record
from curlora.store.folder import RunFolder
from curlora.store.manifest import Manifest, SplitInfo, TaskInfo, TextInfo
from curlora.store.measurements import EvalItem, Predictions, Windows
from curlora.store.run_records import PlannedStage, RunInfo

# Rows right out of 100 at each stage. "a" falls by 2 points, "b" rises, and "seen" falls by 10.
RIGHT = [
    {"seen": 60},
    {"seen": 55, "a": 85},
    {"seen": 55, "a": 85, "b": 50},
    {"seen": 50, "a": 83, "b": 90, "c": 70},
]


def write_folder(path, right=RIGHT, statuses=("done",), perplexity=22.0, rows="rows"):
    split = SplitInfo(rows=100, classes={"x": 100}, digest=rows)
    tasks = [
        TaskInfo(name=name, classes=["x", "y"], eval=split, train=None if name == "seen" else split)
        for name in ("a", "b", "c", "seen")
    ]
    texts = [TextInfo(name="prose", digest="t", scored_tokens=20)] if perplexity else []
    folder, ids = RunFolder(path), [f"m-seed{seed}" for seed in range(len(statuses))]
    write_record(folder.manifest_file, Manifest(name="e", tasks=tasks, texts=texts, runs=ids))
    for seed, status in enumerate(statuses):
        first, *later = (
            PlannedStage(
                tasks=list(name),
                scores=dict.fromkeys(scores, "k"),
                perplexity={"prose": "k"} if perplexity and name in ("", "c") else {},
            )
            for name, scores in zip(["", *"abc"], right, strict=True)
        )
        info = RunInfo(
            id=ids[seed],
            method="m",
            seed=seed,
            tasks=[*"abc"],
            status=status,
            initial=first,
            stages=later,
        )
        folder.write_run_info(info)
        stages = folder.stages(info) if status == "done" else []
        for stage, scores, level in zip(
            stages, right, (20.0, None, None, perplexity), strict=False
        ):
            for task, count in scores.items():
                answers = ["x"] * count + ["y"] * (100 - count)
                found = Predictions(
                    [*map(str, range(100))], answers, ["x"] * 100, (np.arange(100) < count) * 1.0
                )
                files.write_predictions(stage.evaluation_file(EvalItem("scores", task)), found, "k")
            if level:
                windows = Windows(np.full(2, -10 * np.log(level)), np.full(2, 10))
                files.write_windows(
                    stage.evaluation_file(EvalItem("perplexity", "prose")), windows, "k"
                )
    return path


def values(verdict):
    return {c.subject.split(":")[0]: round(c.estimate.value, 6) for c in verdict.checks}


def test_the_drop_is_judged_on_every_task_alone(cli, tmp_path):
    done = cli("gate", write_folder(tmp_path), "--max-drop", 0.02)
    a, b, seen = done.out.splitlines()[:3]
    assert done.code == 3
    assert a.startswith("ok    a: drop in accuracy is 0.0200 (95% interval")
    assert b.startswith("ok    b: drop in accuracy is -0.4000")
    assert seen.startswith("FAIL  seen: drop in accuracy is 0.1000")
    assert seen.endswith("at most 0.02")


@pytest.mark.parametrize(
    ("limit", "code"),
    [
        (("--max-drop", 0.1), 0),
        (("--max-perplexity-ratio", 1.1), 0),
        (("--max-perplexity-ratio", 1.09), 3),
        (("--min-score", "c=0.7"), 0),
        (("--min-score", "c=0.71"), 3),
        (("--max-drop", 0.05, "--stage", "b"), 0),
        (("--min-score", "c=0", "--stage", 1), 3),  # not scored yet
        (("--max-perplexity-ratio", 9, "--stage", 1), 3),  # not measured there
        ((), 2),
        (("--min-score", "d=0.5"), 2),
        (("--min-score", "0.5"), 2),
        (("--max-drop", "nan"), 2),
        (("--max-drop", 1, "--against", "nowhere"), 2),
    ],
)
def test_exit_codes(cli, tmp_path, limit, code):
    assert cli("gate", write_folder(tmp_path), *limit).code == code


@pytest.mark.parametrize("status", ["unfinished", "diverged", "failed"])
def test_a_run_that_did_not_finish_never_passes(cli, tmp_path, status):
    folder = write_folder(tmp_path, statuses=("done", status))
    done = cli("gate", folder, "--max-drop", 1)
    assert (done.code, f"m, seed 1: the run is {status}" in done.out) == (3, True)
    assert cli("gate", folder, "--max-drop", 1, "--seed", 0).code == 0


def test_a_metric_that_is_null_never_passes(tmp_path):
    folder = write_folder(tmp_path, perplexity=None)
    assert not curlora.gate(folder, max_perplexity_ratio=100).passed


@pytest.mark.parametrize("option", ["--stage", "--against"])
def test_a_perplexity_between_tasks_names_the_setting_that_measures_it(cli, tmp_path, option):
    done = cli("gate", write_folder(tmp_path), "--max-perplexity-ratio", 9, option, "a")
    assert (done.code, "perplexity.after_each_task" in done.out) == (3, True)


def test_against_a_stage_or_another_folder(tmp_path):
    folder = write_folder(tmp_path / "new")
    assert values(curlora.gate(folder, max_drop=1, against="a")) == {"a": 0.02, "seen": 0.05}
    shipped = [*RIGHT[:3], {"seen": 50, "a": 80, "b": 95, "c": 70}]
    old = write_folder(tmp_path / "old", shipped, perplexity=11.0)
    verdict = curlora.gate(folder, max_drop=0.04, max_perplexity_ratio=3, against=old)
    assert values(verdict) == {"a": -0.03, "b": 0.05, "c": 0, "seen": 0, "prose": 2}
    assert not verdict.passed
    with pytest.raises(curlora.InputError, match="different"):
        curlora.gate(folder, max_drop=1, against=write_folder(tmp_path / "other", rows="others"))
