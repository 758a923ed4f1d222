"""Training, scoring and perplexity against their peers, in turns, on the benchmark's real data."""

import argparse
import itertools
import math
from collections import defaultdict
from pathlib import Path

import peers
import torch
import transformers

from curlora.checkpoints.snapshots import Snapshot
from curlora.config.schema import MIXED
from curlora.data.examples import Split
from curlora.model.products import linear
from curlora.tasks.evaluator import score_windows
from curlora.tasks.head import HeadTask


def matrix_product_flops(dtype):
    """The best that this machine does in a precision, over a few shapes and both libraries."""
    best = 0
    for rows, inner, columns in [(2048, 2048, 2048), (1700, 768, 3072), (850, 3072, 768)] * 8:
        x, weight = (torch.randn(count, inner, dtype=dtype) for count in (rows, columns))
        for multiply in (torch.nn.functional.linear, linear):
            started = peers.clock()
            multiply(x, weight)
            best = max(best, 2 * rows * inner * columns / (peers.clock() - started))
    return best


def count_tokens(rows):
    return sum(len(row.tokens) for row in rows)


def useful_flops(model, rows):
    """Of the frozen weights' products that a step really needs: none for padding or unread tokens.

    Each is done forward, and backward for its input's gradient, which the first needs not.
    """
    body = model.network.base_model
    blocks = body.h if hasattr(body, "h") else body.layers
    sizes = {name: w.numel() for name, w in blocks[0].named_parameters() if w.ndim == 2}
    block = sum(sizes.values())
    qkv = sum(n for name, n in sizes.items() if name.split(".")[-2][0] in "qkv" or "c_attn" in name)
    tokens = count_tokens(rows)
    return 2 * (tokens * (2 * (len(blocks) - 1) * block + qkv) + len(rows) * 2 * (block - qkv))


def compare_training(setting, classifier, tokenizer, batches, rounds):
    resources, tasks = peers.prepared(*setting)
    systems = ("curlora", "Trainer", "lora", "length-grouped Trainer")
    fastest, tokens = defaultdict(lambda: math.inf), {}
    for turn, task, batch in itertools.product(range(rounds), tasks.values(), range(batches)):
        for name in systems[:: (-1) ** turn]:
            picked = peers.typical_batches(task.rows, 32, batches, grouped="grouped" in name)
            picked, key = picked[32 * batch : 32 * (batch + 1)], (name, task.name, batch)
            rows = [task.rows[index] for index in picked]
            if "Trainer" in name:
                taken = peers.train_with_trainer(classifier, tokenizer, rows, 32)
            else:
                taken = peers.time_ours(setting, name, task.name, picked)
            # Other load only ever adds time, so the fastest round is the truest.
            fastest[key], tokens[key] = min(fastest[key], taken), count_tokens(rows)

    def rate(name, task):
        keys = [(name, task, batch) for batch in range(batches)]
        return sum(tokens[key] for key in keys) / sum(fastest[key] for key in keys)

    weight = {name: count_tokens(task.rows) * task.training.epochs for name, task in tasks.items()}
    flops = sum(useful_flops(resources.model, t.rows) * t.training.epochs for t in tasks.values())
    total = {name: sum(weight[task] / rate(name, task) for task in tasks) for name in systems}
    for name in systems:
        rates = ", ".join(f"{task} {rate(name, task):.0f}" for task in tasks)
        print(f"training, {name}: {sum(weight.values()) / total[name]:.0f} tokens/s ({rates})")
    for ours, peer in itertools.product(("curlora", "lora"), ("Trainer", "length-grouped Trainer")):
        print(f"  {ours} against the {peer}: {total[peer] / total[ours]:.2f}x")
    achieved, best = flops / total["curlora"], matrix_product_flops(classifier.dtype)
    print(f"  useful FLOP/s: {achieved / best:.0%} ({achieved / 1e9:.0f} of {best / 1e9:.0f} G)")
    ceiling = total["length-grouped Trainer"] / (flops / best)
    print(f"  if nothing but those products took time: {ceiling:.2f}x the length-grouped Trainer")


def compare_scoring(resources, tasks, classifier, tokenizer, rounds):
    seconds = defaultdict(float)
    with resources.restored(Snapshot.empty()) as learner:
        for _, task in itertools.product(range(rounds), tasks.values()):
            # An eighth of each evaluation set, so that the tasks weigh as they do in a run.
            split = Split(task.data.eval.examples[::8])
            task.begin_training(learner)
            seconds["padded"] += peers.score_padded(classifier, tokenizer, task.encoded(split))
            started = peers.clock()
            HeadTask.predict(task, learner, split)
            seconds["ours"] += peers.clock() - started
    print(f"scoring against a padded loop: {seconds['padded'] / seconds['ours']:.2f}x")


def extra_memory(work):
    with torch.profiler.profile(profile_memory=True) as profiler:
        work()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda e: e.start_ns())
    return max(itertools.accumulate(e.nbytes() for e in events if e.name() == "[memory]"))


def compare_perplexity(resources, network, rounds):
    text = resources.tokenizer.windows(resources.inputs.texts["wikitext2"])
    work = {
        "ours": lambda: score_windows(resources.model, text).perplexity,
        "guide": lambda: peers.guide_perplexity(network, text.tokens, text.window),
    }
    memory = {name: extra_memory(work[name]) for name in work}
    seconds, values = dict.fromkeys(work, math.inf), {}
    for _, name in itertools.product(range(rounds), work):
        started = peers.clock()
        values[name] = work[name]()
        seconds[name] = min(seconds[name], peers.clock() - started)
    print(
        f"perplexity against the guide: {seconds['guide'] / seconds['ours']:.2f}x the speed, "
        f"{memory['ours'] / memory['guide']:.2f}x the extra memory "
        f"({values['ours']:.4f} and {values['guide']:.4f})"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--batches", type=int, default=3, help="of each task, in each round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dtype", choices=["float32", MIXED], default="float32")
    arguments = parser.parse_args()
    name, rounds = arguments.model, arguments.rounds
    setting = ("standard", arguments.data_dir, name, arguments.dtype)
    resources, tasks = peers.prepared(*setting)

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    kind = transformers.AutoModelForSequenceClassification
    # The peer's fastest form with bfloat16 has all its frozen weights in that.
    dtype = torch.bfloat16 if arguments.dtype == MIXED else torch.float32
    network = kind.from_pretrained(name, num_labels=3, dtype=dtype)
    classifier = peers.lora_classifier(network, tokenizer)
    print(f"{name}, {torch.get_num_threads()} threads")
    compare_scoring(resources, tasks, classifier, tokenizer, 1)  # first, as a warm-up too
    compare_training(setting, classifier, tokenizer, arguments.batches, rounds)
    network = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    compare_perplexity(resources, network, rounds)


if __name__ == "__main__":
    main()
