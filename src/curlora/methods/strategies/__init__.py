"""How tasks follow each other, and what is done against forgetting."""

from curlora.experiment import Method
from curlora.methods.strategies.base import Strategy

__all__ = ["Strategy", "build_strategy"]


def build_strategy(method: Method) -> Strategy:
    return Strategy()
