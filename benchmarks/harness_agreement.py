"""Zero-shot log-likelihoods against lm-evaluation-harness's, on the same local rows.

Needs `pip install lm-eval`, which the product does not. The harness builds each request from its
own task definition, so the prompts are checked too.
"""

import argparse
import tempfile
from pathlib import Path

import lm_eval
import numpy as np
import pyarrow.parquet as pq
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.utils import apply_template
from ruamel.yaml import YAML

import curlora
from curlora.store.folder import RunFolder


def harness_log_likelihoods(model, task, rows):
    definition = Path(lm_eval.__file__).parent / "tasks" / "glue" / task / "default.yaml"
    settings = YAML(typ="safe").load(definition)
    requests = [
        Instance(
            "loglikelihood", row, (apply_template(settings["doc_to_text"], row), f" {word}"), 0
        )
        for row in rows
        for word in settings["doc_to_choice"]
    ]
    found = model.loglikelihood(requests, disable_tqdm=True)
    return np.array([likelihood for likelihood, _ in found]).reshape(len(rows), -1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--rows", type=int, default=100)
    arguments = parser.parse_args()

    first_rows = {"limit": arguments.rows, "sample": "first"}
    experiment = {
        "model": arguments.model,
        "training": {"strip_text": False},  # the harness keeps the space that ends SST-2's rows
        "tasks": [{"name": task, "watch": True, "eval": first_rows} for task in ("sst2", "mrpc")],
        "methods": ["frozen"],
        "perplexity": None,
    }
    with tempfile.TemporaryDirectory() as out:
        curlora.run(experiment, out, data_dir=arguments.data_dir, device="cpu", progress=False)
        ours = RunFolder(Path(out)).read().runs[0].initial.predictions

    harness = HFLM(arguments.model, device="cpu", dtype="float32", batch_size=8)
    for task, found in ours.items():
        rows = pq.read_table(arguments.data_dir / task / "validation.parquet").to_pylist()
        rows = rows[: arguments.rows]
        theirs = harness_log_likelihoods(harness, task, rows)
        gold = np.arange(len(rows)), [row["label"] for row in rows]
        log_odds = np.log(found.probabilities) - np.log(found.probabilities[gold])[:, None]
        each_word = log_odds + found.measures["log_likelihood"][:, None]
        same = (theirs.argmax(1) == found.probabilities.argmax(1)).sum()
        print(
            f"{task}: largest difference {np.abs(each_word - theirs).max():.1e}; {same} of "
            f"{len(rows)} predictions agree; theirs begin {theirs[:3].round(4).tolist()}"
        )


if __name__ == "__main__":
    main()
