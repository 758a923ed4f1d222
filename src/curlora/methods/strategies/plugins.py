"""A user's own strategy, from a file or a class."""

from curlora.engine.user_code import load_object
from curlora.errors import InputError
from curlora.experiment.strategies import PlugIn
from curlora.methods.strategies.base import Strategy


def load_plugin(settings: PlugIn) -> Strategy:
    code = load_object(settings.file, settings.name) if settings.file else settings.code
    if not (isinstance(code, type) and issubclass(code, Strategy)):
        raise InputError(f"strategy {settings.name}: it must be a subclass of `curlora.Strategy`.")
    try:
        return code(**settings.arguments)
    except Exception as error:
        raise InputError(
            f"strategy {settings.name}: it cannot be made from the settings {settings.arguments} "
            f"({type(error).__name__}: {error})."
        ) from None
