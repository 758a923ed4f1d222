"""Measure what a language model learns and forgets as it is fine-tuned task after task."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from curlora.adapter import CURLoRAConfig
    from curlora.api.reporting import load_results
    from curlora.api.running import run
    from curlora.errors import InputError

__all__ = ["CURLoRAConfig", "InputError", "load_results", "run"]

# Names load on first use: importing torch takes seconds, and most commands never need it.
_HOMES = {
    "CURLoRAConfig": "curlora.adapter",
    "InputError": "curlora.errors",
    "load_results": "curlora.api.reporting",
    "run": "curlora.api.running",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'curlora' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
