"""A run's weights, as they are saved after a stage or in the middle of one."""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from curlora.checkpoints.full import Full
from curlora.checkpoints.saved_adapter import SavedAdapter
from curlora.config import file_name
from curlora.errors import InputError
from curlora.hashing import digest
from curlora.model.backbone import Backbone
from curlora.model.head import Head
from curlora.model.learner import Adapter, Learner
from curlora.model.ridge import RidgeHead
from curlora.model.tensors import Tensors, add_prefix, copied, strip_prefix
from curlora.store.files import damaged, write_atomically

_REPLAY = "strategy/replay/"


@dataclass(frozen=True)
class Snapshot:
    """A learner's weights as one safetensors file, after a stage or in the middle of one.

    Args:
        tensors: Named `adapter/...`, `head/N/...`, `strategy/...` and, in a checkpoint,
            `trainer/...`. A user's own adapter is under `update/...`, and `adapter/...` then holds
            an equal LoRA, if there is one.
        notes: The file's metadata: the stage's key, each head's classes, and PEFT's configuration.
    """

    tensors: Tensors
    notes: dict[str, Any]

    @classmethod
    def empty(cls) -> "Snapshot":
        """Return the snapshot of the base model, which has no adapter and no heads."""
        return cls({}, {"heads": {}, "peft_config": None})

    @classmethod
    def take(cls, learner: Learner, strategy_state: Tensors, key: str) -> "Snapshot":
        """Return a snapshot with copies of a learner's adapter, heads and strategy state.

        Args:
            learner: The model whose weights are copied.
            strategy_state: The tensors that the run's strategies keep between stages.
            key: The hash that identifies the stage.
        """
        tensors = add_prefix(learner.adapter.saved_under, learner.adapter.state())
        tensors |= add_prefix("strategy", strategy_state)
        for number, head in enumerate(learner.heads.values()):
            tensors |= add_prefix(f"head/{number}", head.state())
        heads = {name: head.classes for name, head in learner.heads.items()}
        return cls(
            copied(tensors),
            {"key": key, "heads": heads, "peft_config": learner.adapter.peft_config()},
        )

    def with_lora(self, config: dict[str, Any], state: Tensors) -> "Snapshot":
        """Return the snapshot with the LoRA that equals its user's adapter."""
        tensors = self.tensors | copied(add_prefix("adapter", state))
        return Snapshot(tensors, self.notes | {"peft_config": config})

    @property
    def needs_code(self) -> bool:
        """Whether only the user's own code can compute with these weights."""
        return bool(strip_prefix("update", self.tensors)) and not self.notes["peft_config"]

    def require_loadable(self) -> None:
        """Raise `InputError` if these weights cannot be loaded without the user's code."""
        if self.needs_code:
            raise InputError(
                "this adapter's update is not linear in its input, so it cannot be merged, or "
                "loaded without your code. Only `curlora run` can use it: to score other rows, add "
                "them to the experiment as a task with `watch: true`."
            )

    @property
    def strategy_state(self) -> Tensors:
        """The tensors that the run's strategy kept."""
        return strip_prefix("strategy", self.tensors)

    def restore(self, learner: Learner) -> None:
        """Load the adapter and the heads into a learner."""
        learner.adapter.load(strip_prefix(learner.adapter.saved_under, self.tensors))
        training = [name for name, head in learner.heads.items() if head.weight.requires_grad]
        learner.heads.clear()
        for name, head in self.heads().items():
            learner.heads[name] = head.to(learner.model.device).requires_grad_(name in training)

    def attach(self, model: Backbone, seed: int) -> Adapter:
        """Attach to `model`, and return, an adapter of the kind that these weights need.

        The weights are not loaded yet: `restore` does that. `seed` is the run's seed.
        """
        state = strip_prefix("adapter", self.tensors)
        config = self.notes["peft_config"]
        if config:
            return SavedAdapter(model, {"config": config, "state": state}, seed)
        return Full(model, {}, seed) if state else Adapter(model, {}, seed)

    @property
    def kind(self) -> str:
        """The kind of adapter that these weights need: "peft", "full" or "frozen"."""
        self.require_loadable()
        if self.notes["peft_config"]:
            return "peft"
        return "full" if strip_prefix("adapter", self.tensors) else "frozen"

    def heads(self) -> dict[str, Head]:
        """Rebuild the saved classification heads, and return them by name."""
        heads: dict[str, Head] = {}
        for number, (name, classes) in enumerate(self.notes["heads"].items()):
            weights = copied(strip_prefix(f"head/{number}", self.tensors))
            if "gram" in weights:
                heads[name] = RidgeHead.from_state(classes, weights)
            else:
                heads[name] = Head(classes, weights["weight"], weights.get("bias"))
        return heads

    def with_head(self, name: str, classes: list[str], state: Tensors) -> "Snapshot":
        """Return a snapshot in which the head `name` has these classes, and any tensors given."""
        number = list(self.notes["heads"]).index(name)
        tensors = self.tensors | copied(add_prefix(f"head/{number}", state))
        return Snapshot(tensors, self.notes | {"heads": self.notes["heads"] | {name: classes}})

    def holds_replayed_text(self, task: str) -> bool:
        """Return whether the snapshot stores the tokens of a task's rows in the replay buffer."""
        return f"{_REPLAY}{file_name(task)}/tokens" in self.tensors

    def without_replayed_text(self) -> "Snapshot":
        """Return a snapshot whose replay buffer keeps only row indices, and no tokens or labels."""
        kept = {
            key: tensor
            for key, tensor in self.tensors.items()
            if not key.startswith(_REPLAY) or key.endswith("/indices")
        }
        return Snapshot(kept, self.notes)

    def write(self, path: Path, mode: int = 0o666) -> None:
        """Write the snapshot to `path` atomically, as safetensors with checksums.

        A new file gets the permissions `mode`, less the umask.
        """
        notes = json.loads(json.dumps(self.notes)) | {"checksum": _checksum(self.tensors)}
        notes["header_checksum"] = _header_checksum(self.tensors, notes)
        write_atomically(path, save(self.tensors, {"curlora": json.dumps(notes)}), mode)

    @classmethod
    def read(cls, path: Path) -> "Snapshot":
        """Read the snapshot at `path`. Raise `InputError` if it is unreadable or corrupt."""
        try:
            with safe_open(path, "pt") as file:
                notes = json.loads(file.metadata()["curlora"])
                tensors = copied({key: file.get_tensor(key) for key in file.keys()})  # noqa: SIM118
            header = notes.pop("header_checksum", None)  # which earlier releases did not write
            if header not in (None, _header_checksum(tensors, notes)):
                raise ValueError("its header's checksum does not match")
            if notes.pop("checksum") != _checksum(tensors):
                raise ValueError("its checksum does not match")
            return cls(tensors, notes)
        except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
            # A stage may lack its weights by design, so only a missing folder is trained again.
            is_stage = path.name == "weights.safetensors"
            raise damaged(
                path, error, f"the folder {path.parent.name}" if is_stage else "it"
            ) from None


def _header_checksum(tensors: Tensors, notes: dict[str, Any]) -> str:
    """Return a hash of the tensors' names, dtypes and shapes, and of the metadata."""
    return digest({key: [str(t.dtype), list(t.shape)] for key, t in tensors.items()}, notes)


def _checksum(tensors: Tensors) -> str:
    """Return the CRC-32 of all the tensors' bytes, in key order, as hex."""
    value = 0
    for key in sorted(tensors):
        value = zlib.crc32(tensors[key].flatten().view(torch.uint8).numpy().data, value)
    return f"{value:08x}"
