"""Measure what a language model learns and forgets as it is fine-tuned task after task."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from curlora.adapter import CURLoRAConfig as CURLoRAConfig
    from curlora.analysis.metrics import compute_accuracy as compute_accuracy
    from curlora.analysis.metrics import compute_perplexity as compute_perplexity
    from curlora.api.diff import diff as diff
    from curlora.api.evaluate import evaluate as evaluate
    from curlora.api.export import export_model as export_model
    from curlora.api.gate import gate as gate
    from curlora.api.predict import predict as predict
    from curlora.api.protect import protect as protect
    from curlora.api.repair import repair as repair
    from curlora.api.report import compare as compare
    from curlora.api.report import load_results as load_results
    from curlora.api.run import run as run
    from curlora.api.score import score as score
    from curlora.api.watch import watch as watch
    from curlora.errors import InputError as InputError
    from curlora.methods.strategies.base import Strategy as Strategy

# While torch's threads wait for each other, they spin for milliseconds. On a shared machine that
# takes the core from the very thread they wait for. OpenMP reads this once, as torch is imported.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "500")

# Names load on first use: importing torch takes seconds, and most commands never need it.
_MODULES = {
    "CURLoRAConfig": "adapter",
    "InputError": "errors",
    "Strategy": "methods.strategies.base",
    **dict.fromkeys(["compute_accuracy", "compute_perplexity"], "analysis.metrics"),
    **dict.fromkeys(["compare", "load_results"], "api.report"),
    **{
        name: f"api.{name}"
        for name in ("diff", "evaluate", "gate", "predict", "repair", "run", "score")
    },
    **{name: f"api.{name}" for name in ("protect", "watch")},
    "export_model": "api.export",
}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'curlora' has no attribute {name!r}")
    return getattr(import_module(f"curlora.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
