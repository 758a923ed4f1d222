"""Time `diff` against an earlier release, batched `generate`, and the machine's best product.

    python -m benchmarks.diff_speed RUINED SOUND

The two are adapters of one base model, such as `plain` and `checked/model` in a folder of
studies/cures. Each release starts with an empty cache. Run it on an idle machine. If lm-eval is
installed, it is timed on the same requests.
"""

import argparse
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from importlib.util import find_spec
from io import BytesIO
from pathlib import Path
from unittest.mock import patch

import torch
from huggingface_hub import constants
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

import curlora
from curlora.model.continuous_batch import ContinuousBatch
from curlora.model.language_model import LanguageModel
from curlora.model.products import linear

RELEASE = "89ee8d9"
TIMED_DIFF = """
import sys, time, curlora, peft
start = time.perf_counter()
status = curlora.diff(sys.argv[1], out=sys.argv[2], progress=False).models[0].status
print(time.perf_counter() - start, status)
"""


def release_seconds(adapter, work):
    """Return how long the earlier release's `diff` takes, without its imports, and its verdict."""
    if not (work / "src").exists():
        archive = subprocess.check_output(["git", "archive", RELEASE, "src"])
        with tarfile.open(fileobj=BytesIO(archive)) as files:
            files.extractall(work, filter="data")
    variables = os.environ | {"PYTHONPATH": str(work / "src"), "HF_ASSETS_CACHE": str(work / "old")}
    command = [sys.executable, "-c", TIMED_DIFF, adapter, tempfile.mkdtemp(dir=work)]
    seconds, status = subprocess.check_output(command, env=variables, text=True).split()
    return float(seconds), status


class Recorder:
    """Runs `diff`, and notes its requests, their time, and the tokens of all its passes."""

    def __init__(self, adapter, work):
        self.requests, self.generating, self.tokens = [], 0.0, 0
        finish_one, states = ContinuousBatch.finish_one, LanguageModel.states

        def timed(batch):
            start = time.perf_counter()
            self.requests.append(finish_one(batch))
            self.generating += time.perf_counter() - start
            return self.requests[-1]

        def counted(model, arguments, *rest):
            self.tokens += arguments["input_ids"].numel()
            return states(model, arguments, *rest)

        with (
            patch.object(ContinuousBatch, "finish_one", timed),
            patch.object(LanguageModel, "states", counted),
            patch.object(constants, "HF_ASSETS_CACHE", str(work / "new")),
        ):
            start = time.perf_counter()
            found = curlora.diff(adapter, out=tempfile.mkdtemp(dir=work), progress=False)
            self.seconds = time.perf_counter() - start
        self.status = found.models[0].status


def stock_replies(model, request):
    """Write one request's replies with Transformers, in one batch that is padded on the left."""
    width = max(map(len, request.prompts))
    ids = torch.tensor([[0] * (width - len(row)) + row for row in request.prompts])
    mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in request.prompts])
    ends = sorted(request.end_tokens)
    limits = {"max_new_tokens": request.max_new_tokens, "eos_token_id": ends}
    written = model.generate(ids, attention_mask=mask, pad_token_id=ends[0], **limits)
    return [[token for token in row if token not in ends] for row in written[:, width:].tolist()]


def harness_seconds(model, requests):
    """Return how long lm-evaluation-harness takes to answer the requests, 64 rows at a time."""
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    tokenizer = AutoTokenizer.from_pretrained(model.name_or_path)
    harness = HFLM(model, tokenizer=tokenizer, batch_size=64)
    instances = []
    for request in requests:
        settings = {"until": [tokenizer.eos_token], "max_gen_toks": request.max_new_tokens}
        for prompt in tokenizer.batch_decode(request.prompts):
            instances.append(Instance("generate_until", {}, (prompt, settings), 0))
    start = time.perf_counter()
    harness.generate_until(instances, disable_tqdm=True)
    return time.perf_counter() - start


def best_product():
    """Return the operations a second of the fastest of several float32 matrix products."""
    rates = []
    for multiply in (linear, torch.nn.functional.linear):
        for rows, size in ((256, 1024), (512, 2048), (2048, 2048)):
            x, weight = torch.randn(rows, size), torch.randn(size, size)
            for _ in range(5):
                start = time.perf_counter()
                multiply(x, weight)
                rates.append(2 * rows * size**2 / (time.perf_counter() - start))
    return max(rates)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ruined")
    parser.add_argument("sound")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for title, adapter in (
            ("a ruined model and its base", arguments.ruined),
            ("one more, sound checkpoint", arguments.sound),
        ):
            before, old_status = release_seconds(adapter, Path(folder))
            now = Recorder(adapter, Path(folder))
            print(
                f"{title}: {now.seconds:.0f} s ({now.status}), against {before:.0f} s in "
                f"{RELEASE} ({old_status}): {now.seconds / before:.2f} times as long",
                flush=True,
            )
    model = AutoPeftModelForCausalLM.from_pretrained(arguments.sound, dtype=torch.float32)
    model = model.merge_and_unload()
    requests = [each for each in now.requests if len(each.prompts) > 1]  # but for the base's probe
    start = time.perf_counter()
    stock = [reply for request in requests for reply in stock_replies(model, request)]
    seconds = time.perf_counter() - start
    ours = [reply for request in requests for reply in request.outputs]
    same = sum(first == second for first, second in zip(ours, stock, strict=True))
    print(
        f"its requests: {now.generating:.0f} s, against {seconds:.0f} s for `generate`: "
        f"{seconds / now.generating:.1f} times as fast. {same} of {len(ours)} replies are the same."
    )
    # The output layer is left out, since most tokens of a prompt never reach it.
    useful = 2 * model.num_parameters(exclude_embeddings=True) * now.tokens / now.seconds
    best = best_product()
    print(f"its {now.tokens:,} tokens: {useful / best:.0%} of {best / 1e9:.0f} GFLOP/s", flush=True)
    if find_spec("lm_eval"):
        seconds = harness_seconds(model, requests)
        print(f"lm-eval: {seconds:.0f} s, so ours is {seconds / now.generating:.1f} times as fast")


if __name__ == "__main__":
    main()
