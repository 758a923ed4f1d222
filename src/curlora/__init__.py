"""Measure what a language model learns and forgets as it is fine-tuned task after task."""

import os
import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from curlora.adapter import CURLoRAConfig as CURLoRAConfig
    from curlora.callbacks.protect import protect as protect
    from curlora.callbacks.watch import watch as watch
    from curlora.diff.check import Case as Case
    from curlora.diff.check import Check as Check
    from curlora.diff.command import diff as diff
    from curlora.errors import InputError as InputError
    from curlora.experiment.analysis.metrics import compute_accuracy as compute_accuracy
    from curlora.experiment.analysis.metrics import compute_perplexity as compute_perplexity
    from curlora.experiment.api.amend import amend as amend
    from curlora.experiment.api.classifier import Classifier as Classifier
    from curlora.experiment.api.evaluate import evaluate as evaluate
    from curlora.experiment.api.export import export_model as export_model
    from curlora.experiment.api.predict import predict as predict
    from curlora.experiment.api.run import run as run
    from curlora.experiment.api.score import score as score
    from curlora.experiment.methods.adapters.layer_update import LayerUpdate as LayerUpdate
    from curlora.experiment.methods.strategies.base import Strategy as Strategy
    from curlora.repair.command import repair as repair
    from curlora.results import compare as compare
    from curlora.results import gate as gate
    from curlora.results import load_results as load_results
    from curlora.results import save_charts as save_charts
    from curlora.targets.target import Reply as Reply

# While torch's threads wait for each other, they spin for milliseconds. On a shared machine that
# takes the core from the very thread they wait for. OpenMP reads this once, as torch is imported.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "500")

# Names load on first use: importing torch takes seconds, and most commands never need it.
_MODULES = {
    "CURLoRAConfig": "adapter",
    "Case": "diff.check",
    "Check": "diff.check",
    "Classifier": "experiment.api.classifier",
    "InputError": "errors",
    "LayerUpdate": "experiment.methods.adapters.layer_update",
    "Reply": "targets.target",
    "Strategy": "experiment.methods.strategies.base",
    "amend": "experiment.api.amend",
    "compare": "results",
    "compute_accuracy": "experiment.analysis.metrics",
    "compute_perplexity": "experiment.analysis.metrics",
    "diff": "diff.command",
    "evaluate": "experiment.api.evaluate",
    "export_model": "experiment.api.export",
    "gate": "results",
    "load_results": "results",
    "predict": "experiment.api.predict",
    "protect": "callbacks.protect",
    "repair": "repair.command",
    "run": "experiment.api.run",
    "save_charts": "results",
    "score": "experiment.api.score",
    "watch": "callbacks.watch",
}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    """Import a public name's module on first use, and return the function or class."""
    if name not in _MODULES:
        raise AttributeError(f"module 'curlora' has no attribute {name!r}")
    return getattr(import_module(f"curlora.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


class _Package(ModuleType):
    """A module class that keeps `curlora.diff` and `curlora.repair` bound to the functions.

    Importing the subpackages of the same names would otherwise replace those functions.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        # Python sets this attribute whenever it imports a subpackage.
        if not (name in _MODULES and isinstance(value, ModuleType)):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package
