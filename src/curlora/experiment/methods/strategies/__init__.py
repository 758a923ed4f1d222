"""Strategies: how tasks follow each other, and what is done against forgetting."""

from curlora.config import Method
from curlora.config.strategies import PlugIn
from curlora.config.user_code.classes import LoadedCode, require_accepted
from curlora.data.inputs import Inputs
from curlora.experiment.methods.strategies.base import Combined, Strategy


def build_strategy(method: Method, inputs: Inputs, loaded: LoadedCode) -> Combined:
    """Return a method's strategies as one `Combined`, with empty state.

    `inputs` supplies the general text of an `anchor`, and `loaded` the user's own classes.
    """
    parts = {}
    for settings in method.strategies:
        if isinstance(settings, PlugIn):
            user_class = loaded.subclass(settings.code, Strategy)
            require_accepted(user_class, settings.arguments)
            parts[settings.name] = user_class(**settings.arguments)
        else:
            parts[settings.name] = settings.spec.load()(settings, inputs.anchor_text(settings))
    return Combined(parts)
