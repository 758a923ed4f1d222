"""The remedies that act on a finished fine-tune, which is the run's plain LoRA."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from io import BytesIO
from pathlib import Path
from typing import Any

from datasets import Dataset
from peft import PeftModel
from peft.tuners.lora.intruders import reduce_intruder_dimension
from trl import DistillationConfig, DistillationTrainer

from studies.cures.audit import load_base
from studies.cures.outcomes import OLD_RELEASE
from studies.cures.tasks import BATCH
from studies.cures.training import Run, trained

_ROOT = Path(__file__).parents[2]
_DISTILLED_TOKENS = 24


def load_adapter(run: Run, folder: Path, is_trainable: bool = False) -> Any:
    """Load an adapter on the run's base model, with stock PEFT."""
    return PeftModel.from_pretrained(load_base(run.task.model), folder, is_trainable=is_trainable)


def scaled(run: Run, factor: float) -> Any:
    """Multiply the update by `factor`."""
    model = load_adapter(run, run.plain)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data *= factor
    return model


def without_intruders(run: Run, searched: float) -> Any:
    """Shrink the intruder dimensions among each weight's `searched` largest directions, with PEFT.

    Among PEFT's default of 10, these fine-tunes have none, so it changes nothing at any strength.
    """
    model = load_adapter(run, run.plain).float()  # it takes an SVD of each weight
    reduce_intruder_dimension(model, top_k=int(searched), logging_sink=None)
    return model


def distilled(run: Run, steps: float) -> Any:
    """Distil from the base model with TRL, on general questions, for this many steps."""
    rows = [{"prompt": row["prompt"]} for row in run.general_rows(int(steps) * BATCH)]
    arguments = run.arguments(run.task.rate / 5, int(steps))
    trainer = DistillationTrainer(
        model=load_adapter(run, run.plain, is_trainable=True),
        teacher_model=load_base(run.task.model),
        args=DistillationConfig(**arguments, max_completion_length=_DISTILLED_TOKENS),
        train_dataset=Dataset.from_list(rows),
    )
    return trained(trainer)


def repaired(run: Run, _: float) -> Any:
    """Run `curlora repair` with its defaults."""
    return _repair(run, _ROOT / "src", run.folder / "repair")


def repaired_by_old_release(run: Run, _: float) -> Any:
    """Run `curlora repair` as it was in `OLD_RELEASE`, which is read from git."""
    archive = subprocess.check_output(["git", "archive", OLD_RELEASE, "src"], cwd=_ROOT)
    with tarfile.open(fileobj=BytesIO(archive)) as files:
        files.extractall(run.folder / OLD_RELEASE, filter="data")
    return _repair(run, run.folder / OLD_RELEASE / "src", run.folder / "old-repair")


def verdict(run: Run, model: Any) -> str:
    """Save a model, and return the status that `curlora diff` gives it."""
    folder = run.folder / "checked"
    shutil.rmtree(folder, ignore_errors=True)
    model.save_pretrained(folder / "model")
    arguments = ["diff", folder / "model", "--task", run.file("test"), "--out", folder / "diff"]
    _curlora(arguments, _ROOT / "src", run.folder / "repair" / "cache")
    results = json.loads((folder / "diff" / "results.json").read_bytes())
    return str(results["diff"]["models"][0]["status"])


def repair_verdict(run: Run, _: Any) -> str:
    """Return the status that the `diff` within `curlora repair` gave its result."""
    [file] = (run.folder / "repair").glob("model*/repair.json")
    return str(json.loads(file.read_bytes())["after"]["status"])


def _repair(run: Run, source: Path, folder: Path) -> Any:
    """Repair with an empty cache. Return the model that is written, whether it passed or not."""
    shutil.rmtree(folder, ignore_errors=True)
    tasks = ["--task", run.file("train"), "--task", run.file("test")]
    _curlora(["repair", run.plain, *tasks, "--out", folder / "model"], source, folder / "cache")
    [written] = folder.glob("model*")
    return load_adapter(run, written)


def _curlora(arguments: list[str | Path], source: Path, cache: Path) -> None:
    """Run a command of the curlora in `source`. Exit code 3, a model that fails, is no error."""
    variables = os.environ | {"PYTHONPATH": str(source), "HF_ASSETS_CACHE": str(cache)}
    done = subprocess.run([sys.executable, "-m", "curlora", *arguments], env=variables, check=False)
    if done.returncode != 3:
        done.check_returncode()
