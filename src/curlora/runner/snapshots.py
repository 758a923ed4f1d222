"""A run's weights as one safetensors file: after a stage, or in the middle of one."""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from curlora.engine.heads import Head
from curlora.engine.learner import Learner
from curlora.engine.tensors import Tensors, below, copied, under
from curlora.methods.strategies.combined import Combined
from curlora.records.atomic import write_atomically
from curlora.records.tables import damaged


@dataclass(frozen=True)
class Snapshot:
    tensors: Tensors
    notes: dict[str, Any]

    @classmethod
    def take(cls, learner: Learner, strategy: Combined, key: str) -> "Snapshot":
        tensors = under("adapter", learner.adapter.state()) | under(
            "strategy", strategy.saved_state()
        )
        for number, head in enumerate(learner.heads.values()):
            tensors |= under(f"head/{number}", head.state_dict())
        heads = {name: head.classes for name, head in learner.heads.items()}
        return cls(
            copied(tensors),
            {"key": key, "heads": heads, "peft_config": learner.adapter.peft_config()},
        )

    def restore(self, learner: Learner, strategy: Combined) -> None:
        learner.adapter.load(below("adapter", self.tensors))
        strategy.load_state(below("strategy", self.tensors))
        training = [name for name, head in learner.heads.items() if head.weight.requires_grad]
        learner.heads.clear()
        for name, head in self.heads().items():
            learner.heads[name] = head.to(learner.model.device).requires_grad_(name in training)

    def adapter(self) -> tuple[str, dict[str, Any]]:
        """The kind of adapter that can take these weights, and its options."""
        if config := self.notes["peft_config"]:
            return "peft", {"config": config}
        return "full" if below("adapter", self.tensors) else "frozen", {}

    def heads(self) -> dict[str, Head]:
        heads = {}
        for number, (name, classes) in enumerate(self.notes["heads"].items()):
            weights = copied(below(f"head/{number}", self.tensors))
            heads[name] = Head(classes, weights["weight"], weights.get("bias"))
        return heads

    def write(self, path: Path) -> None:
        notes = self.notes | {"checksum": _checksum(self.tensors)}
        write_atomically(path, save(self.tensors, {"curlora": json.dumps(notes)}))

    @classmethod
    def read(cls, path: Path) -> "Snapshot":
        try:
            with safe_open(path, "pt") as file:
                notes = json.loads(file.metadata()["curlora"])
                tensors = copied({key: file.get_tensor(key) for key in file.keys()})  # noqa: SIM118
            if notes.pop("checksum") != _checksum(tensors):
                raise ValueError("its checksum does not match")
            return cls(tensors, notes)
        except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
            raise damaged(path, error) from None


def _checksum(tensors: Tensors) -> str:
    value = 0
    for key in sorted(tensors):
        value = zlib.crc32(tensors[key].flatten().view(torch.uint8).numpy().data, value)
    return f"{value:08x}"
