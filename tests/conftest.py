import gc
import json
import os
import platform
from contextlib import contextmanager
from typing import NamedTuple
from uuid import uuid4

import pytest

from tests.support import (
    SHARED_DATA,
    save_tiny_model,
    task_rows,
    write_prose,
    write_rows,
    write_task,
)

# Tiny models gain nothing from threads, and the test processes would fight over the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Training amplifies rounding, and AVX-512 rounds differently from AVX2.
if platform.machine() in ("x86_64", "AMD64"):
    os.environ.setdefault("ATEN_CPU_CAPABILITY", "avx2")
    os.environ.setdefault("MKL_ENABLE_INSTRUCTIONS", "AVX2")
    os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX2")


def pytest_addoption(parser):
    parser.addoption("--cuda", action="store_true", help="use the GPU, for tests/cuda")


def pytest_configure(config):
    if not config.getoption("cuda"):  # the other tests expect a CPU's float32
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_ignore_collect(collection_path, config):
    return (collection_path.name == "cuda" and not config.getoption("cuda")) or None


def pytest_collection_modifyitems(items):
    """The slowest files first, so that the test processes finish together."""
    slow = (
        "test_published_code",
        "test_cluster",
        "test_torchrun",
        "test_interruptions",
        "test_perplexity",
    )
    items.sort(key=lambda item: item.path.stem not in slow)


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks the libraries' million objects


def pytest_runtest_setup(item):
    if item.get_closest_marker("real_data") and not SHARED_DATA.is_dir():
        pytest.skip("the benchmark's data is not in ../shared/data")


@pytest.fixture(autouse=True)
def _no_data_folder_from_the_environment(monkeypatch):
    monkeypatch.delenv("CURLORA_DATA_DIR", raising=False)


@pytest.fixture(autouse=True)
def _own_evaluation_cache(monkeypatch, tmp_path_factory):
    cache = tmp_path_factory.getbasetemp() / f"assets-{uuid4().hex}"
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(cache))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a random two-layer GPT-2."""
    return save_tiny_model(tmp_path_factory.mktemp("tiny-gpt2"))


@pytest.fixture
def experiment(tmp_path, tiny_model):
    """Two small tasks on the tiny model, as a mapping that a test may change."""
    return {
        "model": str(tiny_model),
        "methods": ["frozen", {"adapter": "lora", "rank": 4}, {"adapter": "curlora", "rank": 4}],
        "training": {"epochs": 2, "batch_size": 8, "learning_rate": 0.01, "max_length": 64},
        "tasks": [write_task(tmp_path, "mood"), write_task(tmp_path, "thing")],
        "perplexity": {"source": str(write_prose(tmp_path)), "window": 64},
    }


@pytest.fixture
def mixed(experiment, tmp_path):
    """A head, label words, generation with a metric of the user's, and a watched task."""
    (tmp_path / "mine.py").write_text(
        "def length(prediction, answers):\n    return len(prediction)"
    )
    copies = [{"text": row["text"], "answer": row["label"]} for row in task_rows("size", 24)]
    generation = {"name": "size", "format": "generation", "max_new_tokens": 2, "holdout": 6}
    generation |= {
        "train": write_rows(tmp_path / "g.jsonl", copies),
        "metric": f"{tmp_path}/mine.py:length",
    }
    watched = {"name": "seen", "format": "label_words", "watch": True}
    watched["eval"] = write_rows(tmp_path / "w.jsonl", task_rows("size", 8, seed=2))
    experiment["tasks"][1]["format"] = "label_words"
    experiment["tasks"] += [generation, watched]
    return experiment


@pytest.fixture
def experiment_file(tmp_path):
    """Writes a mapping as an experiment file, and returns its path."""

    def write(values):
        path = tmp_path / "experiment-file.yaml"
        path.write_text(json.dumps(values, indent=1, default=str), encoding="utf-8")
        return path

    return write


@pytest.fixture
def trained_stages(monkeypatch):
    """A list that notes each stage that is trained from now on, as `run id/stage-N`."""
    from curlora.experiment.runner.trained import StageTraining

    trained, original = [], StageTraining.run

    def noted(self, *arguments):
        trained.append("/".join(self.stage.path.parts[-2:]))
        original(self, *arguments)

    monkeypatch.setattr(StageTraining, "run", noted)
    return trained


@pytest.fixture
def stopped_after(monkeypatch):
    """Gives a context whose training must be interrupted after so many steps, of a named task."""
    from curlora.training.trainer import GradientDescent

    step = GradientDescent.step

    @contextmanager
    def stopped(steps, task=None):
        def stopping(self):
            if task in (None, self.tasks[0].name) and len(self.log) == steps:
                raise KeyboardInterrupt
            step(self)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(GradientDescent, "step", stopping)
            yield

    return stopped


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process."""
    from curlora.cli import main

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as left:
            main([str(argument) for argument in arguments])
        return Outcome(left.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture
def measured(monkeypatch):
    """The names of the models that a diff asks anything, and does not find cached, from now on."""
    from curlora.diff.requests import CachedRequests

    names, original = set(), CachedRequests._cached

    def noted(asker, *arguments):
        *request, compute = arguments

        def compute_and_note(advance):
            names.add(asker.target.name)
            return compute(advance)

        return original(asker, *request, compute_and_note)

    monkeypatch.setattr(CachedRequests, "_cached", noted)
    return names
