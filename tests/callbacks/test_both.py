"""What `watch` and `protect` share: the trainers that they work with, and those they refuse."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import KasaConfig, LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    Trainer,
    TrainingArguments,
)

import curlora
from curlora import InputError
from tests.callbacks.trainers import (
    PLAIN_SGD,
    assert_only_protect_changed_anything,
    load,
    logged,
    make,
    train_three_ways,
    weights,
)
from tests.support import save_multimodal_model, tiny_network

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

CHECKPOINTING = {"gradient_checkpointing": True}
SETUPS = {
    "lora": {},
    "curlora": {"adapter": "curlora", "learning_rate": 0.5},
    "qlora": {"adapter": "qlora", **CHECKPOINTING},
    "pissa": {"adapter": "pissa"},
    "full in bf16": {"adapter": "full", "bf16": True, **CHECKPOINTING},
    "reentrant": {**CHECKPOINTING, "gradient_checkpointing_kwargs": {"use_reentrant": True}},
    "sft in bf16": {"kind": "sft", "bf16": True, "neftune_noise_alpha": 5, **CHECKPOINTING},
    "sft packed": {"kind": "sft", "packing": True, "gradient_accumulation_steps": 2},
    "sft full": {"kind": "sft", "adapter": "full"},
    "dpo": {"kind": "dpo", **CHECKPOINTING},
    "dpo full": {"kind": "dpo", "adapter": "full"},
}


@pytest.mark.parametrize("setup", SETUPS.values(), ids=SETUPS)
def test_watch_changes_nothing_and_protect_lowers_the_drift(base, tmp_path, setup):
    rate = {"learning_rate": 0.002} if setup.get("adapter") in ("full", "pissa") else {}
    alone, watched, protected = train_three_ways(base, tmp_path, **rate | setup)
    assert_only_protect_changed_anything(alone, watched, protected)
    own = [entry for entry in watched.state.log_history if "forgetting/kl" not in entry]
    assert own[:-1] == alone.state.log_history[:-1]  # the last has the times
    assert logged(protected, "loss")[1] == logged(alone, "loss")[1]
    anchor = logged(protected, "forgetting/anchor")
    assert anchor[1] < 0.1 * anchor[2]


@pytest.mark.parametrize("adapter", ["lora", "full"])
def test_a_resumed_run_ends_as_one_that_was_never_stopped(base, tmp_path, adapter):
    def train(checkpoint=None):
        trainer = make(
            base, tmp_path, adapter=adapter, max_steps=6, save_strategy="steps", save_steps=3
        )
        curlora.watch(trainer, every=2, limit=3)
        curlora.protect(trainer, rows=7)
        trainer.train(resume_from_checkpoint=checkpoint)
        return weights(trainer), curlora.load_results(tmp_path / "_forgetting").diff

    whole, resumed = train(), train(str(tmp_path / "checkpoint-3"))
    torch.testing.assert_close(resumed[0], whole[0], rtol=0, atol=0)
    names = ["step-0", "step-2", "checkpoint-3", "step-4", "checkpoint-6"]
    assert [model.name for model in resumed[1].models] == names
    assert resumed[1] == whole[1]


def test_two_processes_do_what_one_does_and_stop_together(base, tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    script = ["-m", "tests.callbacks.trainers", base, tmp_path]
    command = [sys.executable, "-m", "torch.distributed.run", *launch, *script]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    one = make(base, tmp_path / "one", dropout=0.0, max_steps=3, learning_rate=0.5, **PLAIN_SGD)
    curlora.protect(one, rows=3)
    one.train()
    for rank in (0, 1):
        torch.testing.assert_close(torch.load(tmp_path / f"weights-{rank}.pt"), weights(one))
    assert (tmp_path / "log-1.json").read_text().count("forgetting/kl") == 2
    terms = [e.get("forgetting/anchor") for e in json.loads((tmp_path / "log-0.json").read_text())]
    expected = list(logged(one, "forgetting/anchor").values())
    assert [term for term in terms if term is not None] == pytest.approx(expected, abs=1e-5)
    assert expected[-1] > 1e-3
    models = curlora.load_results(tmp_path / "_forgetting").diff.models
    assert [model.name for model in models] == ["step-0", "step-3"]
    assert done.stderr.count("Stopping.") == 1


@pytest.mark.parametrize("attach", [curlora.watch, curlora.protect])
def test_what_is_not_supported_is_refused_before_the_first_step(base, tmp_path, attach):
    def changed(**settings):
        trainer = make(base, tmp_path)
        vars(trainer.args).update(settings)
        return trainer

    soft = PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM")
    (trained := make(base, tmp_path, adapter="full", save_strategy="steps", save_steps=2)).train()
    for trainer, message in [
        (load(base), "Give it the trainer"),
        (changed(deepspeed={"zero_optimization": {"stage": 3}}), "not with DeepSpeed"),
        (changed(fsdp=True), "FSDP"),
        (changed(optim="schedule_free_adamw"), "another `optim`"),
        (Trainer(model_init=lambda: load(base), args=TrainingArguments(tmp_path)), "`model_init`"),
        (
            make(base, tmp_path, model=AutoModelForSequenceClassification.from_pretrained(base)),
            "causal language model",
        ),
        (make(base, tmp_path, model=get_peft_model(load(base, "full"), soft)), "prompt"),
        (trained, "before `train"),
    ]:
        with pytest.raises(InputError, match=message):
            attach(trainer)
    with pytest.raises(InputError, match="Give a"):
        attach(make(base, tmp_path), -1)
    attach(lost := make(base, tmp_path / "other", model=load(tmp_path / "checkpoint-2", "full")))
    with pytest.raises(InputError, match="Load the base model"):
        lost.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    attach(thawed := make(base, tmp_path))
    thawed.model.requires_grad_()
    with pytest.raises(InputError, match="unfrozen after"):
        thawed.train()


@pytest.mark.parametrize("attach", [curlora.watch, curlora.protect])
def test_a_model_that_any_earlier_trainer_changed_is_not_taken_for_the_base(base, tmp_path, attach):
    (first := make(base, tmp_path, adapter="full", save_strategy="steps")).train()
    second = make(base, tmp_path, model=first.model)
    with pytest.raises(InputError, match=r"has been trained since.*`base="):
        attach(second)
    attach(first, base=first.model)
    with pytest.raises(InputError, match="Load the base model"):
        first.train(resume_from_checkpoint=True)


@pytest.mark.parametrize("attach", [curlora.watch, curlora.protect])
def test_the_weights_that_kasa_cut_down_are_not_taken_for_the_base(base, tmp_path, attach):
    config = LoraConfig(r=4, kasa_config=KasaConfig(), task_type="CAUSAL_LM")
    trainer = make(base, tmp_path, model=get_peft_model(load(base, "full"), config))
    with pytest.raises(InputError, match=r"its adapter has changed it.*`base="):
        attach(trainer)
    attach(trainer, base=base)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_pissa_is_the_base_at_first_and_not_when_it_is_trained_further(base, tmp_path, dtype):
    config = LoraConfig(init_lora_weights="pissa", task_type="CAUSAL_LM")
    first = make(base, tmp_path, model=get_peft_model(load(base, "full").to(dtype), config))
    curlora.protect(first)
    first.train()
    first.model.save_pretrained(tmp_path / "adapter")
    model = PeftModel.from_pretrained(load(base, "full"), tmp_path / "adapter", is_trainable=True)
    with pytest.raises(InputError, match=r"has been trained since.*`base="):
        curlora.protect(make(base, tmp_path, model=model))


def test_a_model_from_the_hub_is_compared_with_each_cached_revision(base, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    snapshots = tmp_path / "hub/models--someone--tiny/snapshots"
    model = load(base, "full")
    model.save_pretrained(snapshots / ("b" * 40))
    for weight in model.parameters():
        weight.data += 0.01
    model.save_pretrained(snapshots / ("a" * 40))
    model = AutoModelForCausalLM.from_pretrained(
        "someone/tiny", revision="b" * 40, local_files_only=True
    )
    curlora.protect(make(base, tmp_path, model=model))
    make(base, tmp_path, model=model).train()
    with pytest.raises(InputError, match=r"has been trained since.*`base='someone/tiny'`"):
        curlora.protect(make(base, tmp_path, model=model))


def test_a_model_in_another_precision_or_with_more_tokens_counts_as_untrained(base, tmp_path):
    model = load(base, "full").bfloat16().float()
    model.resize_token_embeddings(520)
    assert curlora.watch(make(base, tmp_path, model=model), limit=2)


def test_drift_is_measured_from_the_base_that_is_given(base, tmp_path):
    (first := make(base, tmp_path, adapter="full")).train()
    first.save_model(saved := tmp_path / "trained")
    [expected] = curlora.diff(saved, base, limit=4, out=tmp_path / "diff", progress=False).models
    second = make(base, tmp_path, model=first.model)
    curlora.watch(second, limit=4, base=base)
    curlora.protect(second, base=load(base, "full"))
    second.train()
    assert logged(second, "forgetting/kl")[0] == pytest.approx(expected.drift[0].kl.value, 1e-3)
    assert logged(second, "forgetting/anchor")[1] > 0.1  # from its own start, it would be 0


@pytest.mark.parametrize("kind", ["experts", "added tokens", "two attentions"])
def test_unusual_models_train_as_they_would_have(base, tmp_path, kind):
    def model():
        torch.manual_seed(0)
        if kind == "experts":
            shape = {"num_key_value_heads": 2, "intermediate_size": 16, "num_local_experts": 4}
            return tiny_network(
                "mixtral", output_router_logits=True, router_aux_loss_coef=1.0, **shape
            )
        if kind == "added tokens":
            config = LoraConfig(trainable_token_indices=[5, 9], task_type="CAUSAL_LM")
            return get_peft_model(tiny_network("llama", tie_word_embeddings=True), config)
        attention = {"text_config": "eager", "vision_config": "sdpa"}
        save_multimodal_model(folder := tmp_path / "model", "gemma3")
        return AutoModelForImageTextToText.from_pretrained(folder, attn_implementation=attention)

    (alone := make(base, tmp_path, model=model())).train()
    curlora.watch(both := make(base, tmp_path, model=model()), limit=2)
    curlora.protect(both, weight=0)
    both.train()
    torch.testing.assert_close(weights(both), weights(alone), rtol=0, atol=0)
    assert logged(both, "forgetting/kl")[4] > 1e-4
