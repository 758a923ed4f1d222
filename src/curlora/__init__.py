"""Measure what a language model learns and forgets as it is fine-tuned task after task."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from curlora.adapter import CURLoRAConfig
    from curlora.analysis.metrics import compute_accuracy, compute_perplexity
    from curlora.api.evaluate import evaluate
    from curlora.api.export import export_model
    from curlora.api.gate import gate
    from curlora.api.predict import predict
    from curlora.api.report import compare, load_results
    from curlora.api.run import run
    from curlora.api.score import score
    from curlora.errors import InputError
    from curlora.methods.strategies import Strategy

__all__ = [
    "CURLoRAConfig",
    "InputError",
    "Strategy",
    "compare",
    "compute_accuracy",
    "compute_perplexity",
    "evaluate",
    "export_model",
    "gate",
    "load_results",
    "predict",
    "run",
    "score",
]

# Names load on first use: importing torch takes seconds, and most commands never need it.
_HOMES = {
    "CURLoRAConfig": "curlora.adapter",
    "InputError": "curlora.errors",
    "Strategy": "curlora.methods.strategies",
    "compare": "curlora.api.report",
    "compute_accuracy": "curlora.analysis.metrics",
    "compute_perplexity": "curlora.analysis.metrics",
    "evaluate": "curlora.api.evaluate",
    "export_model": "curlora.api.export",
    "gate": "curlora.api.gate",
    "load_results": "curlora.api.report",
    "predict": "curlora.api.predict",
    "run": "curlora.api.run",
    "score": "curlora.api.score",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'curlora' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
