"""The public benchmarks beside lm-evaluation-harness: the same scores, and the rows a second.

Needs `pip install lm-eval`, which the product does not. The harness builds each request from its
own task definition and the same local rows, so the prompts are checked too. Neither time includes
loading the model or the data.

python benchmarks/harness_agreement.py DATA_DIR arc_easy sciq --rows 500
"""

import argparse
import time
from pathlib import Path
from unittest.mock import patch

import datasets
import lm_eval
import numpy as np
import torch
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from curlora.config import load_experiment
from curlora.data.inputs import load_inputs
from curlora.data.model_files import find_model
from curlora.experiment.runner.resources import RunResources
from curlora.model.learner import Learner
from curlora.progress import Progress
from curlora.store.measurements import EvalItem

MMLU_SUBJECT = "abstract_algebra"  # the first 100 rows


def ours(model, name, rows, data_dir):
    task = {"name": name, "watch": True, "eval": {"limit": rows, "sample": "first"}}
    settings = {"model": model, "tasks": [task], "methods": ["frozen"], "perplexity": None}
    if name in ("sst2", "mrpc"):  # the harness keeps the space that ends SST-2's rows
        settings["training"] = {"strip_text": False}
    experiment = load_experiment(settings)
    files = find_model(experiment.model, Path())
    resources = RunResources(files, load_inputs(experiment, data_dir), "cpu")
    evaluator = resources.evaluator(experiment.methods[0], Progress())
    started = time.perf_counter()
    found = evaluator.run(Learner.of(resources.model), EvalItem("scores", name))
    return found, time.perf_counter() - started


def local_data(folder):
    """Stand in for `datasets.load_dataset`. A split that the folder lacks is never scored."""
    found = {
        file.stem: datasets.Dataset.from_parquet(str(file)) for file in folder.glob("*.parquet")
    }
    spare = dict.fromkeys(("train", "validation", "test", "dev"), next(iter(found.values())))
    return patch("datasets.load_dataset", lambda *_, **__: datasets.DatasetDict(spare | found))


def theirs(harness, manager, name, rows, data_dir):
    task, seconds = f"mmlu_{MMLU_SUBJECT}" if name == "mmlu" else name, []

    def timed(method):
        def call(*arguments, **options):
            started = time.perf_counter()
            result = method(*arguments, **options)
            seconds.append(time.perf_counter() - started)
            return result

        return call

    methods = {each: timed(getattr(harness, each)) for each in ("loglikelihood", "generate_until")}
    with local_data(data_dir / name), patch.multiple(harness, **methods):
        results = lm_eval.simple_evaluate(
            harness, tasks=[task], limit=rows, task_manager=manager, bootstrap_iters=0
        )
    return results["samples"][task][:rows], sum(seconds)


def agreement(found, samples):
    """Count the rows with the same score, and compare the text or the right log-likelihood."""
    metric = "acc" if "acc" in samples[0] else "exact_match"
    same = f"{(found.scores == [sample[metric] for sample in samples]).sum()} of {len(samples)}"
    if metric == "exact_match":
        texts = zip(found.predictions, samples, strict=True)
        return same, f"{sum(text == sample['resps'][0][0] for text, sample in texts)} texts equal"
    gaps = [
        min(abs(own - reply[0]) for reply in sample["filtered_resps"])
        for own, sample in zip(found.measures["log_likelihood"], samples, strict=True)
    ]
    return same, f"log-likelihoods within {np.max(gaps):.0e}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("tasks", nargs="+")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--rows", type=int, default=100)
    parser.add_argument("--harness-batch", type=int, default=16)
    arguments = parser.parse_args()
    harness = HFLM(
        arguments.model, device="cpu", dtype="float32", batch_size=arguments.harness_batch
    )
    manager = TaskManager()
    print(f"{torch.get_num_threads()} threads")
    print(
        "| task | same score | | our rows a second | the harness's | ratio |\n" + "|---" * 6 + "|"
    )
    for name in arguments.tasks:
        rows = min(arguments.rows, 100) if name == "mmlu" else arguments.rows
        samples, their_seconds = theirs(harness, manager, name, rows, arguments.data_dir)
        found, seconds = ours(arguments.model, name, rows, arguments.data_dir)
        speeds = (
            f"{rows / seconds:.1f}",
            f"{rows / their_seconds:.1f}",
            f"{their_seconds / seconds:.1f}",
        )
        print(f"| {' | '.join([name, *agreement(found, samples), *speeds])} |", flush=True)


if __name__ == "__main__":
    main()
