"""How tasks follow each other, and what is done against forgetting."""

from curlora.data.anchors import AnchorTexts
from curlora.experiment import Method
from curlora.experiment.strategies import PlugIn, StrategySettings
from curlora.methods.strategies.anchor import Anchor
from curlora.methods.strategies.base import Strategy
from curlora.methods.strategies.combined import Combined
from curlora.methods.strategies.distill import Distill
from curlora.methods.strategies.ewc import Ewc
from curlora.methods.strategies.isolated import Isolated
from curlora.methods.strategies.joint import Joint
from curlora.methods.strategies.orthogonal import Orthogonal
from curlora.methods.strategies.plugins import load_plugin
from curlora.methods.strategies.replay import Replay

__all__ = ["Strategy", "build_strategy"]

STRATEGIES: dict[str, type[Strategy]] = {
    "joint": Joint,
    "isolated": Isolated,
    "replay": Replay,
    "ewc": Ewc,
    "distill": Distill,
    "anchor": Anchor,
    "orthogonal": Orthogonal,
}


def build_strategy(method: Method, texts: AnchorTexts) -> Combined:
    return Combined({each.name: _build(each, texts) for each in method.strategies})


def _build(settings: StrategySettings, texts: AnchorTexts) -> Strategy:
    if isinstance(settings, PlugIn):
        return load_plugin(settings)
    return STRATEGIES[settings.name](**texts.filled_in(settings))
