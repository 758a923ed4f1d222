"""`watch` and `protect` in a trainer on a GPU."""

import pytest
import torch
from accelerate.state import AcceleratorState

import curlora
from tests.callbacks.trainers import logged, make, weights
from tests.support import TEMPLATE, save_tiny_model

pytestmark = pytest.mark.filterwarnings("ignore")

SETUPS = {
    "lora": {},
    "lora in fp16": {"fp16": True},
    "curlora": {"adapter": "curlora", "learning_rate": 0.5},
    "qlora": {"adapter": "qlora", "bf16": True, "gradient_checkpointing": True},
    "full in bf16": {"adapter": "full", "bf16": True, "learning_rate": 0.002},
    "sft in bf16": {"kind": "sft", "bf16": True, "gradient_checkpointing": True},
    "dpo": {"kind": "dpo"},
}


@pytest.fixture
def base(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    folder = save_tiny_model(tmp_path / "chat", "llama", max_position_embeddings=512)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    yield folder
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("setup", SETUPS.values(), ids=SETUPS)
def test_watch_changes_nothing_and_protect_lowers_the_drift(base, tmp_path, setup):
    def train(is_watched=False, weight=None):
        trainer = make(base, tmp_path / "out", max_steps=8, use_cpu=False, **setup)
        if is_watched:
            curlora.watch(trainer, every=4, limit=4)
        if weight is not None:
            curlora.protect(trainer, weight, rows=8)
        trainer.train()
        assert trainer.model.device.type == "cuda"
        return trainer

    alone, watched, protected = train(), train(True), train(True, 30)
    torch.testing.assert_close(weights(watched), weights(alone), rtol=0, atol=0)
    drift = logged(watched, "forgetting/kl")
    assert drift[0] < 1e-5 < 1e-3 < drift[8]
    assert logged(protected, "forgetting/kl")[8] < 0.7 * drift[8]
