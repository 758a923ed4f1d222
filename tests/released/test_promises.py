"""What a release offered and stored, as that release recorded it, still holds."""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import curlora
from tests.released.experiments import run_all, stored_keys
from tests.released.surface import surface
from tests.support import run

pytestmark = pytest.mark.slow

RELEASE = Path(__file__).parent / "8c7dd10"
CORRECTED = ("chat", "own", "called")  # they generate text, which the release scored wrongly


# On by default where the model has a chat template. The changelog has the upgrade step.
CHANGED_DEFAULTS = {"experiment.methods.strategy.anchor.chat": "null"}


MANUAL_WORDS = {
    word
    for page in (*RELEASE.parents[2].glob("docs/*.md"), RELEASE.parents[2] / "README.md")
    for word in re.findall(r"\w+", page.read_text(encoding="utf-8"))
}


def is_shown(name):
    """Whether the manual could have led a program to use a name. Results have further fields."""
    _, _, fields = name.partition("().")
    if fields.startswith("diff") and not name.startswith(("curlora.diff", "curlora.load_results")):
        return False  # only the folder of a diff has that
    return not fields or set(fields.split(".")) <= MANUAL_WORDS


def recorded(name, release=RELEASE.name):
    return json.loads((RELEASE.with_name(release) / f"{name}.json").read_text())


@pytest.fixture
def out(tmp_path, monkeypatch):
    """The release's run folders. The working folder holds their inputs."""
    shutil.unpack_archive(RELEASE / "folders.tar.xz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path / "out"
    sys.modules.pop("released_user_code", None)


@pytest.mark.parametrize("release", ["8c7dd10", "89ee8d9"])
def test_no_public_name_parameter_flag_key_or_default_is_lost(release):
    now = surface()
    then = {name: value for name, value in recorded("surface", release).items() if is_shown(name)}
    assert len(then) > 300
    expected = {name: CHANGED_DEFAULTS.get(name, value) for name, value in then.items()}
    for name, value in expected.items():  # no caller can depend on the position of `**keywords`
        if str(value).startswith("variadic keyword") and "variadic keyword" in now.get(name, ""):
            expected[name] = now[name]
    assert {name: now.get(name, "gone") for name in then} == expected


def without_corrected(keys):
    return {
        name: without_corrected(value) if isinstance(value, dict) else value
        for name, value in keys.items()
        if name not in CORRECTED
    }


def test_its_folders_resume_with_the_same_keys_and_no_work(out, trained_stages):
    def stage_files():
        files = out.glob("*/runs/*/stage-*/*")
        kept = (f for f in files if f.stem.removeprefix("predictions-") not in CORRECTED)
        return {file: file.stat().st_mtime_ns for file in kept}

    def results():
        return {f: json.loads(f.read_text())["runs"] for f in out.glob("*/results.json")}

    files, before = stage_files(), results()
    for file in out.glob("*/runs/*/run.json"):  # so that stale keys cannot pass for new ones
        file.write_text(json.dumps(json.loads(file.read_text()) | {"position": -1}))
    run_all()
    assert all(json.loads(f.read_text())["position"] >= 0 for f in out.glob("*/runs/*/run.json"))
    now, then = stored_keys(out), recorded("keys")
    assert without_corrected(now) == without_corrected(then)
    for task in CORRECTED:
        assert now["formats"][task][0] == then["formats"][task][0]  # how it was trained
        assert now["formats"][task][1] != then["formats"][task][1]  # how it is scored
    assert trained_stages == []
    assert stage_files() == files
    for file, runs in results().items():
        for now, then in zip(runs, before[file], strict=True):
            assert now["status"] == "done"
            assert now["metrics"] == pytest.approx(now["metrics"] | then["metrics"])
            then["cost"]["processes"] = 1
            kept = then.keys() - {"metrics", "perplexity"}
            assert {key: now[key] for key in kept} == {key: then[key] for key in kept}


def test_its_text_scores_are_called_outdated_until_they_are_redone(out):
    def outdated():
        findings = curlora.load_results(out / "formats").findings
        return [finding.task for finding in findings if finding.code == "scores-outdated"]

    assert outdated() == ["chat"]
    run_all()
    assert outdated() == []


def test_its_stored_answers_are_scored_again_where_the_weights_are_gone(out, trained_stages):
    stage = out / "formats/runs/lora-2-seed0/stage-3"
    (stage / "weights.safetensors").unlink()
    table = pq.read_table(file := stage / "predictions-chat.parquet")
    gold = table["gold"].to_pylist()
    answers = [f"\u201c{gold[0]}\u201d", *(f"-{answer}" for answer in gold[1:])]
    then = {"prediction": answers, "score": [0.0] + [1.0] * len(gold[1:])}  # by the release's rules
    for name, values in then.items():
        table = table.set_column(table.column_names.index(name), name, [values])
    pq.write_table(table, file)
    run_all()
    assert pq.read_table(file)["score"].to_pylist() == [1.0] + [0.0] * len(gold[1:])
    assert len(gold) > 1 and trained_stages == []


@pytest.mark.parametrize("folder", ["adapters", "strategies"])
def test_its_weights_give_the_predictions_that_it_stored(out, folder):
    for result in curlora.load_results(out / folder).runs:
        found = curlora.predict(out / folder, "mood-eval.jsonl", method=result.method, task="mood")
        stage = out / folder / "runs" / result.id / f"stage-{len(result.stages)}"
        stored = pq.read_table(stage / "predictions-mood.parquet")["probabilities"].to_pylist()
        np.testing.assert_allclose([[*r.probabilities.values()] for r in found], stored, atol=1e-4)


def test_a_strategy_can_use_all_that_the_manual_lists(experiment, tmp_path):
    import torch

    seen = set()

    class Everything(curlora.Strategy):
        def begin(self, learner):
            assert learner.adapter.parameters().keys() == learner.trainable().keys()

        def before_stage(self, learner, tasks, earlier):
            seen.add((tasks[0].name, len(earlier), len(tasks[0].rows), len(self.state)))

        def losses(self, learner, batch):
            task, rows, model = batch.task, batch.rows, learner.model
            hidden = task.read(learner, rows)
            torch.testing.assert_close(hidden, batch.hidden)
            torch.testing.assert_close(hidden, model.hidden([row.tokens for row in rows]))
            labels = torch.tensor([row.label for row in rows])
            by_hand = torch.nn.functional.cross_entropy(learner.heads[task.name](hidden), labels)
            torch.testing.assert_close(task.losses(learner, rows, hidden).mean(), by_hand)
            with learner.adapter.disabled():
                assert model.logits(model.hidden([rows[0].tokens])).shape == (1, 512)
            return {"noise": torch.rand((), generator=learner.random("noise", batch.step))}

        def after_stage(self, learner, tasks):
            self.state[tasks[0].name] = torch.ones(1)

    experiment["methods"] = [{"adapter": "lora", "rank": 2, "strategy": Everything}]
    [result] = run(experiment, tmp_path / "out").runs
    assert (result.status, result.problem) == ("done", None)
    assert seen == {("mood", 0, 24, 0), ("thing", 1, 24, 1)}
