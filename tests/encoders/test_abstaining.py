"""A classifier's probabilities are calibrated, it can abstain, and it is loaded once to serve."""

import json
import random

import numpy as np
import pytest
from scipy.special import softmax

import curlora
from curlora.stats.calibration import Calibration
from curlora.store.measurements import Predictions
from tests.support import FILLER, run, task_rows, write_rows

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

HELD_OUT = task_rows("thing", 100, seed=1)
TEXTS = [row["text"] for row in HELD_OUT]


@pytest.fixture(scope="module")
def folder(bert, tmp_path_factory):
    root = tmp_path_factory.mktemp("abstaining")
    task = {"name": "january", "head": "queue", "eval": str(write_rows(root / "e.jsonl", HELD_OUT))}
    task["train"] = str(write_rows(root / "t.jsonl", task_rows("thing", 90)))
    methods = [{"adapter": "ridge", "features": 64}, {"adapter": "lora", "rank": 2}]
    settings = {"training": {"max_length": 32, "head_learning_rate": 0.05}, "perplexity": None}
    run({"model": str(bert), "methods": methods, "tasks": [task]} | settings, root / "out")
    return root / "out"


def predictions(logits, gold):
    classes = list(map(str, range(logits.shape[1])))
    answers, gold = list(map(str, logits.argmax(1))), list(map(str, gold))
    scores = np.array([a == b for a, b in zip(answers, gold, strict=True)], float)
    return Predictions(gold, answers, gold, scores, None, classes, softmax(logits, axis=1))


@pytest.mark.parametrize("temperature", [0.4, 2.5])
def test_the_temperature_that_made_the_labels_is_found(temperature):
    draw = np.random.default_rng(0)
    logits = 2 * draw.normal(size=(5000, 6))
    gold = (logits + draw.gumbel(size=logits.shape)).argmax(1)
    found = Calibration.fit([predictions(temperature * logits, gold)], has_temperature=True)
    assert found.temperature == pytest.approx(temperature, rel=0.05)
    assert found.confidence.mean() == pytest.approx(found.is_right.mean(), abs=0.02)


def test_a_few_right_rows_do_not_make_it_certain():
    found = Calibration.fit([predictions(5 * np.eye(2)[[0, 1] * 4], [0, 1] * 4)], True)
    assert found.confidence == pytest.approx(0.95, abs=0.005)  # 1 - 1 / (8 + 2) / 2


@pytest.mark.parametrize("method", ["ridge", "lora"])
@pytest.mark.parametrize("coverage", [0.5, 0.95, 1])
def test_that_share_of_the_held_out_rows_gets_a_class(folder, method, coverage):
    found = curlora.predict(folder, TEXTS, method=method, coverage=coverage)
    kept = [max(row.probabilities.values()) for row in found if row.prediction]
    left = [max(row.probabilities.values()) for row in found if not row.prediction]
    assert len(kept) == 100 * coverage and min(kept) > max(left, default=0)


def test_the_command_leaves_the_class_empty_and_takes_a_heads_name(folder, cli, tmp_path):
    file = write_rows(tmp_path / "new.jsonl", HELD_OUT)
    printed = cli(
        "predict", folder, file, "--method", "ridge", "--task", "queue", "--coverage", 0.8
    )
    cells = [line.split(",") for line in printed.out.splitlines()[1:]]
    assert sum(not row[1] for row in cells) == 20 and "20 of them are below" in printed.err
    assert all(row[2] == max(row[3:]) for row in cells)
    assert "like 0.95" in cli("predict", folder, file, "--coverage", 95).err
    assert "Accuracy against coverage" in (folder / "report.html").read_text()


def test_an_export_abstains_on_the_same_rows(folder, tmp_path):
    from sentence_transformers import SentenceTransformer

    export = curlora.export_model(folder, tmp_path / "out", format="merged", method="ridge")
    threshold = json.loads((export / "thresholds.json").read_text())["0.9"]
    confidence = softmax(SentenceTransformer(str(export)).encode(TEXTS), axis=1).max(1)
    found = curlora.predict(folder, TEXTS, method="ridge", coverage=0.9)
    assert [bool(row.prediction) for row in found] == list(confidence >= threshold)
    assert f"| 90% | {threshold:.4f} |" in (export / "README.md").read_text()


def test_diff_reads_an_export_for_sentence_transformers(folder, tmp_path):
    tuned = curlora.export_model(folder, tmp_path / "tuned", format="merged", method="ridge")
    base = curlora.export_model(folder, tmp_path / "base", format="merged", method="lora")
    file = write_rows(tmp_path / "rows.jsonl", HELD_OUT)
    [model] = curlora.diff(tuned, base, file, out=tmp_path / "diff", progress=False).models
    ridge, lora = (each.scores[-1][0] for each in curlora.load_results(folder).runs)
    assert (model.tasks[0].base, model.tasks[0].tuned) == pytest.approx((lora, ridge))


@pytest.mark.parametrize("method", ["ridge", "lora"])
def test_a_loaded_classifier_answers_as_predict_does(folder, method):
    texts = [*TEXTS[:20], " ", " ".join(random.Random(0).choices(FILLER, k=200))]
    classify = curlora.Classifier(folder, method=method, coverage=0.8)
    expected = curlora.predict(folder, texts, method=method, coverage=0.8)
    for found in (classify(texts), list(map(classify, texts))):
        assert [row.prediction for row in found] == [row.prediction for row in expected]
        for row, right in zip(found, expected, strict=True):
            assert row.probabilities == pytest.approx(right.probabilities, abs=1e-4)
    assert classify([]) == [] and classify.classes == ["animal", "food", "tool"]
    with pytest.raises(curlora.InputError, match="text 2: is a NoneType, and should be a string"):
        classify(["a cat", None])
    for wrong in ({"text": ["a cat"]}, None, "\ud83d"):
        with pytest.raises(curlora.InputError):
            classify(wrong)
