"""A folder that format 1 wrote. Every later version must open it: never regenerate it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import curlora
from tests.support import run


@pytest.fixture
def stored(tmp_path):
    return Path(shutil.copytree(Path(__file__).parent / "8c7dd10/format-1", tmp_path / "moved"))


def test_its_records_give_the_results_that_were_stored(stored):
    then = json.loads((stored / "out" / "results.json").read_text())["runs"]
    now = curlora.compare(stored / "out", out=stored / "report").runs
    assert [result.status for result in now] == ["done"] * 3
    for old, new in zip(then, now, strict=True):
        assert (new.id, new.scores, new.settings) == (old["id"], old["scores"], old["settings"])
        assert new.perplexity.after_task == pytest.approx(old["perplexity"]["after_task"])
        assert {name: new.metrics[name] for name in old["metrics"]} == pytest.approx(old["metrics"])


@pytest.mark.parametrize("method", ["probe", "cur", "olora"])
def test_its_weights_give_the_predictions_that_were_stored(stored, method):
    found = curlora.predict(stored / "out", stored / "mood-eval.jsonl", method=method, task="mood")
    table = pq.read_table(stored / f"out/runs/{method}-seed0/stage-2/predictions-mood.parquet")
    chances = [list(row.probabilities.values()) for row in found]
    np.testing.assert_allclose(chances, table["probabilities"].to_pylist(), atol=1e-4)


def test_a_task_can_be_appended_without_training_the_others_again(stored, trained_stages):
    file = stored / "experiment.yaml"
    file.write_text(file.read_text() + "  - {name: again, train: mood-train.jsonl}\n")
    assert {result.status for result in run(file, stored / "out", device="cpu").runs} == {"done"}
    assert {stage.split("/")[1] for stage in trained_stages} == {"stage-3"}
