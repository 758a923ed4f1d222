"""`watch` and `protect` in a trainer on a GPU."""

import pytest

from tests.callbacks.conftest import _own_accelerator_state, base  # noqa: F401
from tests.callbacks.trainers import assert_only_protect_changed_anything, train_three_ways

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


@pytest.mark.parametrize("setup", SETUPS.values(), ids=SETUPS)
def test_watch_changes_nothing_and_protect_lowers_the_drift(base, tmp_path, setup):  # noqa: F811
    trainers = train_three_ways(base, tmp_path, use_cpu=False, **setup)
    assert {trainer.model.device.type for trainer in trainers} == {"cuda"}
    assert_only_protect_changed_anything(*trainers)
