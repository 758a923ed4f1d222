"""Each kind of adapter: what it puts into the model, and how that is fitted."""

from typing import NamedTuple

from curlora.engine.learner import Adapter
from curlora.engine.training import GradientDescent, Trainer
from curlora.methods.adapters.configured import Configured
from curlora.methods.adapters.full import Full
from curlora.methods.adapters.low_rank import CURLoRA, LoRA
from curlora.methods.adapters.probe import LogisticFit


class Kind(NamedTuple):
    adapter: type[Adapter]
    trainer: type[Trainer] = GradientDescent


ADAPTERS = {
    "frozen": Kind(Adapter),
    "probe": Kind(Adapter, LogisticFit),
    "lora": Kind(LoRA),
    "curlora": Kind(CURLoRA),
    "full": Kind(Full),
    "peft": Kind(Configured),
}
