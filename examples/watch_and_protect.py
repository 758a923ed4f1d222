"""Fine-tune a chat model with TRL twice, with and without `protect`, and draw its drift by step.

It learns to answer a line of a film review with JSON. Needs `pip install trl matplotlib`.
"""

import argparse
import json

import matplotlib.pyplot as plt
from datasets import load_dataset
from peft import LoraConfig
from transformers import set_seed
from trl import SFTConfig, SFTTrainer

import curlora

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--data", default="stanfordnlp/sst2", help="a Hub id or a Parquet folder")
parser.add_argument("--steps", type=int, default=32)
parser.add_argument("--out", default="runs/protect")
options = parser.parse_args()


def as_chat(row):
    answer = json.dumps({"mood": ["negative", "positive"][row["label"]]})
    return {
        "prompt": [{"role": "user", "content": row["sentence"].strip()}],
        "completion": [{"role": "assistant", "content": answer}],
    }


reviews = load_dataset(options.data, split="train").shuffle(seed=0).take(8 * options.steps)
chats = reviews.map(as_chat, remove_columns=reviews.column_names)
figure, axes = plt.subplots(figsize=(6, 3.2), layout="constrained")
for name, marker in (("plain", "o"), ("protected", "s")):
    set_seed(0)
    settings = SFTConfig(
        f"{options.out}/{name}",
        max_steps=options.steps,
        learning_rate=1e-3,
        bf16=False,  # which is slow on most CPUs
        gradient_checkpointing=False,
    )
    adapter = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = SFTTrainer(options.model, settings, train_dataset=chats, peft_config=adapter)

    curlora.watch(trainer, every=4)
    if name == "protected":
        curlora.protect(trainer)
    trainer.train()

    logs = [entry for entry in trainer.state.log_history if "forgetting/kl" in entry]
    steps, drift = ([entry[key] for entry in logs] for key in ("step", "forgetting/kl"))
    axes.plot(steps, drift, marker=marker, label=name, clip_on=False)

axes.axhline(0.1, color="grey", linestyle=":", label="limit")
axes.set_yscale("symlog", linthresh=0.01)
axes.set(xlabel="step", ylabel="drift from the base model (nats)", ylim=(0, None))
axes.legend(frameon=False, ncols=3, loc="lower right")
axes.spines[["top", "right"]].set_visible(False)
figure.savefig(f"{options.out}/drift.png", dpi=130)
