"""The examples run from start to end, here on a tiny model and a few made-up rows."""

import runpy
import sys
from pathlib import Path

import datasets
import pytest
from safetensors.torch import load_file

from tests.adapter.helpers import tiny, tiny_tokenizer

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    tiny("gpt2").save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.chdir(tmp_path)

    def run(script, rows):
        for split in ("train", "validation"):
            datasets.Dataset.from_list(rows).to_parquet(tmp_path / "rows" / f"{split}.parquet")
        options = ["--model", "./model", "--data", "./rows", "--out", "out", "--steps", "2"]
        monkeypatch.setattr(sys, "argv", [script, *options])
        runpy.run_path(str(EXAMPLES / script))

    return run


def test_the_sentiment_example_saves_a_trained_adapter(run_example):
    rows = [{"sentence": "w5 w6 ", "label": 0}, {"sentence": "w7 w8 w9 ", "label": 1}]
    run_example("adapter_sentiment.py", rows)
    saved = load_file("out/adapter_model.safetensors")
    assert saved["base_model.model.transformer.h.0.attn.c_attn.curlora_U"].any()
    assert "base_model.model.score.weight" in saved


def test_the_squad_example_exports_a_trained_adapter(run_example):
    pytest.importorskip("trl")
    row = {"context": "w5 w6 w7", "question": "w8 w9", "answers": {"text": ["w6"]}}
    run_example("adapter_squad.py", [row] * 4)
    exported = load_file("out/lora/adapter_model.safetensors")
    assert exported["base_model.model.transformer.h.0.attn.c_attn.lora_B.weight"].any()
