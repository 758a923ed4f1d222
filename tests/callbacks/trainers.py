"""Tiny trainers of each kind. Run as a script, it is one of the processes of a DDP run."""

import gc
import json
import sys
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    Trainer,
    TrainingArguments,
    default_data_collator,
    set_seed,
)

import curlora
from curlora.adapter.sampling import prevent_repacking
from tests.support import task_rows

SETTINGS = {
    "max_steps": 4,
    "learning_rate": 0.02,
    "per_device_train_batch_size": 4,
    "logging_steps": 1,
    "save_strategy": "no",
    "bf16": False,
    "gradient_checkpointing": False,
    "use_cpu": True,
    "dataloader_pin_memory": False,
    "disable_tqdm": True,
}
PLAIN_SGD = {"optim": "sgd", "lr_scheduler_type": "constant", "max_grad_norm": 0}


def load(base, adapter="lora", dropout=0.1):
    set_seed(0)
    if adapter == "qlora":
        four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        model = AutoModelForCausalLM.from_pretrained(base, quantization_config=four_bits)
        prevent_repacking(model := prepare_model_for_kbit_training(model, False))
    else:
        model = AutoModelForCausalLM.from_pretrained(base, attention_dropout=dropout)
    if adapter == "full":
        return model
    if adapter == "curlora":
        return get_peft_model(model, curlora.CURLoRAConfig(r=4, task_type="CAUSAL_LM"))
    start = {"init_lora_weights": "pissa"} if adapter == "pissa" else {}
    options = {"target_modules": "all-linear", "lora_dropout": dropout, "task_type": "CAUSAL_LM"}
    return get_peft_model(model, LoraConfig(**options, **start))


def make(base, out, kind="plain", adapter="lora", dropout=0.1, model=None, **changes):
    model, settings = model or load(base, adapter, dropout), SETTINGS | changes
    tokenizer = AutoTokenizer.from_pretrained(base, pad_token="<eos>")
    if kind == "plain":
        ids = torch.randint(2, 300, (32, 9), generator=torch.Generator().manual_seed(0)).tolist()
        rows = [{"input_ids": row, "labels": row} for row in ids]
        arguments = TrainingArguments(str(out), **settings)
        return Trainer(model, arguments, default_data_collator, rows, rows[:4], tokenizer)

    import trl

    def said(role, text):
        return [{"role": role, "content": text}]

    asked = [
        (said("user", r["text"]), said("assistant", r["label"])) for r in task_rows("mood", 32)
    ]
    if kind == "sft":
        rows = [{"prompt": prompt, "completion": answer} for prompt, answer in asked]
        trainer, arguments = trl.SFTTrainer, trl.SFTConfig(str(out), max_length=64, **settings)
    else:
        rows = [{"prompt": p, "chosen": a, "rejected": said("assistant", "we")} for p, a in asked]
        trainer, arguments = trl.DPOTrainer, trl.DPOConfig(str(out), **settings)
    rows = Dataset.from_list(rows)
    return trainer(model, args=arguments, train_dataset=rows, processing_class=tokenizer)


def weights(trainer):
    return {k: v.detach().clone() for k, v in trainer.model.named_parameters() if v.requires_grad}


def logged(trainer, key):
    return {entry["step"]: entry[key] for entry in trainer.state.log_history if key in entry}


def train_three_ways(base, out, **setup):
    """Trainers after eight steps: one alone, one watched, and one watched and protected."""

    def train(is_watched=False, weight=None):
        trainer = make(base, out, max_steps=8, **setup)
        if is_watched:
            curlora.watch(trainer, every=4, limit=4)
        if weight is not None:
            curlora.protect(trainer, weight, rows=8)
        trainer.train()
        return trainer

    return train(), train(True), train(True, 30)


def assert_only_protect_changed_anything(alone, watched, protected):
    torch.testing.assert_close(weights(watched), weights(alone), rtol=0, atol=0)
    drift = logged(watched, "forgetting/kl")
    assert list(drift) == [0, 4, 8]
    assert drift[0] < 1e-5 < 1e-3 < drift[8]
    assert logged(protected, "forgetting/kl")[8] < 0.7 * drift[8]


if __name__ == "__main__":
    base, out = sys.argv[1], Path(sys.argv[2])
    changes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2} | PLAIN_SGD
    trainer = make(base, out, dropout=0.0, ddp_backend="gloo", **changes | {"learning_rate": 0.5})
    curlora.protect(trainer, rows=3)
    curlora.watch(trainer, every=3, max_drift=1e-5, stop=True)
    trainer.train()
    rank = trainer.args.process_index
    torch.save(weights(trainer), out / f"weights-{rank}.pt")
    (out / f"log-{rank}.json").write_text(json.dumps(trainer.state.log_history))
    # DDP holds the group, and so its threads. One that is still busy at exit aborts the process.
    del trainer
    gc.collect()
    torch.distributed.destroy_process_group()
