"""Measure what a language model learns and forgets as it is fine-tuned task after task."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from curlora.adapter import CURLoRAConfig
    from curlora.analysis.basics import compute_accuracy, compute_perplexity
    from curlora.api.evaluating import evaluate
    from curlora.api.gating import gate
    from curlora.api.reporting import compare, load_results
    from curlora.api.running import run
    from curlora.api.scoring import score
    from curlora.api.using import export_model, predict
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
    "compare": "curlora.api.reporting",
    "compute_accuracy": "curlora.analysis.basics",
    "compute_perplexity": "curlora.analysis.basics",
    "evaluate": "curlora.api.evaluating",
    "export_model": "curlora.api.using",
    "gate": "curlora.api.gating",
    "load_results": "curlora.api.reporting",
    "predict": "curlora.api.using",
    "run": "curlora.api.running",
    "score": "curlora.api.scoring",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'curlora' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
