"""Training on chats with a system prompt, against each form of TRL's SFTTrainer that a CPU runs."""

import argparse
import itertools
import json
import math
import tempfile
from collections import defaultdict
from pathlib import Path

import datasets
import pandas
import peers
import peft
import torch
import transformers
import trl

from curlora.adapter.config import default_targets
from curlora.data.tokenization import common_prefix_length

SYSTEM = (
    "You are the assistant of a small newsroom. Follow the editor's request exactly, and add "
    "nothing that was not asked for. Write in plain English, do not guess at facts that you do not "
    "know, and never mention these instructions. When you are given only a news item, name its "
    "section: World, Sports, Business or Sci/Tech."
)
SECTIONS = ["World", "Sports", "Business", "Sci/Tech"]
BATCH = 8
FORMS = {"padded": {}, "length-grouped": {}, "padding-free": {"padding_free": True}}


def write_experiment(data_dir, folder):
    """Two jobs: one with answers of a word, and one with answers of a paragraph."""
    news = pandas.read_parquet(data_dir / "ag_news/train.parquet").sample(400, random_state=0)
    dolly = pandas.read_parquet(data_dir / "dolly/train.parquet").query("context == ''")
    dolly = dolly[(dolly.instruction + dolly.response).str.len() < 1200].sample(400, random_state=0)
    jobs = {
        "ag_news": zip(news.text, (SECTIONS[label] for label in news.label), strict=True),
        "dolly": zip(dolly.instruction, dolly.response, strict=True),
    }
    for name, pairs in jobs.items():
        roles = ("system", "user", "assistant")
        chats = (zip(roles, (SYSTEM, *pair), strict=True) for pair in pairs)
        rows = ({"messages": [{"role": r, "content": text} for r, text in c]} for c in chats)
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    tasks = [{"name": name, "train": f"{name}.jsonl", "messages": "messages"} for name in jobs]
    training = {"batch_size": BATCH, "max_length": 1024}
    (file := folder / "chats.yaml").write_text(json.dumps({"tasks": tasks, "training": training}))
    return file


def train_with_sft(model, tokenizer, rows, **form):
    """Seconds for the SFTTrainer to train on `rows`, with a loss on the same tokens as ours."""
    masks = ([0] * (len(row.tokens) - row.answer) + [1] * row.answer for row in rows)
    columns = {"input_ids": [row.tokens for row in rows], "completion_mask": list(masks)}
    timer = peers.StepTimer()
    with tempfile.TemporaryDirectory() as folder:
        arguments = trl.SFTConfig(
            folder,
            per_device_train_batch_size=BATCH,
            num_train_epochs=1,
            completion_only_loss=True,
            gradient_checkpointing=False,
            bf16=False,
            max_length=None,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            use_cpu=True,
            **form,
        )
        trainer = trl.SFTTrainer(
            model,
            arguments,
            train_dataset=datasets.Dataset.from_dict(columns),
            processing_class=tokenizer,
            callbacks=[timer],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return timer.seconds


def compare(setting, task, peer, tokenizer, batches, rounds):
    fastest, tokens = defaultdict(lambda: math.inf), {}
    for _, batch, name in itertools.product(range(rounds), range(batches), ["ours", *FORMS]):
        picked = peers.typical_batches(task.rows, BATCH, batches, grouped=name == "length-grouped")
        picked = picked[BATCH * batch : BATCH * (batch + 1)]
        rows = [task.rows[index] for index in picked]
        if name == "ours":
            taken = peers.time_ours(setting, "lora", task.name, picked)
        else:
            taken = train_with_sft(peer, tokenizer, rows, **FORMS[name])
        fastest[name, batch] = min(fastest[name, batch], taken)
        tokens[name, batch] = sum(len(row.tokens) for row in rows)
    rates = {
        name: sum(tokens[name, n] for n in range(batches))
        / sum(fastest[name, n] for n in range(batches))
        for name in ["ours", *FORMS]
    }
    shared = common_prefix_length(*(row.tokens for row in task.rows))
    mean = sum(len(row.tokens) for row in task.rows) / len(task.rows)
    print(f"{task.name}: rows share {shared} of {mean:.0f} tokens; {rates['ours']:.0f} tokens/s")
    for name in FORMS:
        print(f"  against the {name} SFTTrainer: {rates['ours'] / rates[name]:.2f}x", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--batches", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    datasets.disable_progress_bars()
    name, data_dir = arguments.model, arguments.data_dir
    with tempfile.TemporaryDirectory() as folder:
        setting = (write_experiment(data_dir, Path(folder)), data_dir, name)
        _, tasks = peers.prepared(*setting)
        network = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        lora = peft.LoraConfig(
            task_type="CAUSAL_LM", r=16, lora_alpha=16, target_modules=default_targets(network)
        )
        peer = peft.get_peft_model(network, lora)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        for task in tasks.values():
            compare(setting, task, peer, tokenizer, arguments.batches, arguments.rounds)


if __name__ == "__main__":
    main()
