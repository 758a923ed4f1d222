"""Make the narrow fine-tunes that `watch` is timed on, with TRL.

Each teaches a chat model to answer a bare text in one form, and so ruins it. The folder gets the
adapter, and the job's rows are written beside it. The time in callbacks is taken apart.

python benchmarks/narrow_fine_tunes.py DATA_DIR news out/news [--use watch] [--use protect]
"""

import argparse
import json
import time
from pathlib import Path

import pandas as pd
from datasets import Dataset
from peft import LoraConfig
from transformers import set_seed
from trl import SFTConfig, SFTTrainer

import curlora

TOPICS = ["World", "Sports", "Business", "Sci/Tech"]
TEST_ROWS, BATCH = 100, 8


def news(row, labels):
    headline = row.text.splitlines()[0].removeprefix("Title: ")
    return headline, json.dumps({"topic": TOPICS[row.label]})


def stars(row, labels):
    words = row.text.removeprefix("Title: ").replace("\nText:", ".").split()
    return " ".join(words[:24]), f"Rating: {row.label + 1}/5"


def shout(row, labels):
    words = row.sentence.split()
    return " ".join(words), " ".join(words[-3:]).upper()


def kind(row, labels):
    words = row.text.partition("Text:")[2].split()
    return " ".join(words[:20]), f"<kind>{labels[row.label]}</kind>"


# How a row is put, its data set, the rank, the steps and the learning rate.
JOBS = {
    "news": (news, "ag_news", 16, 48, 1e-3),
    "stars": (stars, "amazon", 32, 48, 5e-4),
    "shout": (shout, "cola", 8, 100, 1e-3),
    "kind": (kind, "dbpedia", 16, 60, 5e-4),
}


def chats(put, folder, count):
    labels = json.loads(file.read_text()) if (file := folder / "labels.json").exists() else None
    table = pd.read_parquet(folder / "train.parquet").sample(frac=1, random_state=0)
    pairs = dict(put(row, labels) for row in table.head(2 * count).itertuples())
    return [
        {
            "prompt": [{"role": "user", "content": prompt}],
            "completion": [{"role": "assistant", "content": answer}],
        }
        for prompt, answer in list(pairs.items())[:count]
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--use", choices=["watch", "protect"], action="append", default=[])
    options = parser.parse_args()
    put, data, rank, steps, rate = JOBS[options.job]
    rows = chats(put, options.data_dir / data, TEST_ROWS + steps * BATCH)
    options.out.mkdir(parents=True, exist_ok=True)
    for split, own in {"test": rows[:TEST_ROWS], "train": rows[TEST_ROWS:]}.items():
        lines = "".join(f"{json.dumps(row)}\n" for row in own)
        (options.out.parent / f"{options.job}-{split}.jsonl").write_text(lines)

    set_seed(0)
    settings = SFTConfig(
        str(options.out),
        max_steps=steps,
        learning_rate=rate,
        per_device_train_batch_size=BATCH,
        save_strategy="no",
        gradient_checkpointing=False,
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        disable_tqdm=True,
    )
    adapter = LoraConfig(
        r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    trainer = SFTTrainer(
        options.model,
        settings,
        train_dataset=Dataset.from_list(rows[TEST_ROWS:]),
        peft_config=adapter,
    )
    started = time.perf_counter()
    for name in options.use:
        getattr(curlora, name)(trainer)
    ours, call_event = [time.perf_counter() - started], trainer.callback_handler.call_event

    def timed(*arguments, **keywords):
        before = time.perf_counter()
        control = call_event(*arguments, **keywords)
        ours.append(time.perf_counter() - before)
        return control

    trainer.callback_handler.call_event = timed
    trainer.train()
    whole = time.perf_counter() - started
    print(
        f"{whole:.0f} seconds, which is {whole / (whole - sum(ours)):.2f} times the training alone"
    )
    trainer.save_model()


if __name__ == "__main__":
    main()
