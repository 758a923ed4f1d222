"""Saved weights: a run's own snapshots, and the PEFT adapters or stages that it starts from."""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save

from curlora.config import Method
from curlora.data.model_files import file_digest
from curlora.errors import InputError
from curlora.hashing import digest
from curlora.methods.adapters.peft_adapter import portable_config
from curlora.methods.strategies.base import Combined
from curlora.model.learner import Head, Learner
from curlora.model.tensors import Tensors, add_prefix, copied, strip_prefix
from curlora.store.files import damaged, write_atomically
from curlora.store.folder import RunFolder

_CLASSIFIERS = ("score", "classifier")
_PEFT_NAMES = {"rank": "r"}


@dataclass(frozen=True)
class Snapshot:
    """A learner's weights as one safetensors file, after a stage or in the middle of one.

    Args:
        tensors: Named `adapter/...`, `head/N/...`, `strategy/...` and, in a checkpoint,
            `trainer/...`.
        notes: The file's metadata: the stage's key, each head's classes, and PEFT's configuration.
    """

    tensors: Tensors
    notes: dict[str, Any]

    @classmethod
    def empty(cls) -> "Snapshot":
        """The base model: no adapter and no heads."""
        return cls({}, {"heads": {}, "peft_config": None})

    @classmethod
    def take(cls, learner: Learner, strategy: Combined, key: str) -> "Snapshot":
        tensors = add_prefix("adapter", learner.adapter.state()) | add_prefix(
            "strategy", strategy.saved_state()
        )
        for number, head in enumerate(learner.heads.values()):
            tensors |= add_prefix(f"head/{number}", head.state_dict())
        heads = {name: head.classes for name, head in learner.heads.items()}
        return cls(
            copied(tensors),
            {"key": key, "heads": heads, "peft_config": learner.adapter.peft_config()},
        )

    def restore(self, learner: Learner, strategy: Combined) -> None:
        learner.adapter.load(strip_prefix("adapter", self.tensors))
        strategy.load_state(strip_prefix("strategy", self.tensors))
        training = [name for name, head in learner.heads.items() if head.weight.requires_grad]
        learner.heads.clear()
        for name, head in self.heads().items():
            learner.heads[name] = head.to(learner.model.device).requires_grad_(name in training)

    def adapter(self) -> tuple[str, dict[str, Any]]:
        """Return the name and options of an adapter that can hold these weights."""
        if config := self.notes["peft_config"]:
            return "peft", {"config": config}
        return "full" if strip_prefix("adapter", self.tensors) else "frozen", {}

    def heads(self) -> dict[str, Head]:
        heads = {}
        for number, (name, classes) in enumerate(self.notes["heads"].items()):
            weights = copied(strip_prefix(f"head/{number}", self.tensors))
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


@dataclass(frozen=True)
class StartingPoint:
    """Weights that were trained before, their digest, and anything to tell the user about them."""

    snapshot: Snapshot
    digest: str
    notice: str | None = None


def read_starting_point(folder: Path, model_revision: str) -> StartingPoint:
    """Read a saved PEFT adapter, or a stage of a run on the model with this revision."""
    if (folder / CONFIG_NAME).is_file():
        return _from_peft(folder)
    if (folder / "weights.safetensors").is_file():
        return _from_stage(folder, model_revision)
    raise InputError(
        f"{folder}: holds no saved weights. Give a folder with an {CONFIG_NAME}, or a stage of a "
        "run, such as DIR/runs/lora-16-seed0/stage-2."
    )


def _from_stage(folder: Path, model_revision: str) -> StartingPoint:
    manifest = RunFolder(folder.absolute().parent.parent.parent).manifest()
    if manifest and manifest.model and manifest.model.revision != model_revision:
        raise InputError(
            f"{folder}: was trained on another model ({manifest.model.name}, revision "
            f"{manifest.model.revision}). Use that model."
        )
    stored = Snapshot.read(folder / "weights.safetensors")
    if strip_prefix("strategy/isolated", stored.tensors):
        raise InputError(f"{folder}: holds an adapter for each task. Export one, and give that.")
    tensors = {k: v for k, v in stored.tensors.items() if not k.startswith("strategy/")}
    return StartingPoint(
        Snapshot(tensors, stored.notes), file_digest(folder / "weights.safetensors")
    )


def _from_peft(folder: Path) -> StartingPoint:
    try:
        config = portable_config(json.loads((folder / CONFIG_NAME).read_bytes()))
        weights = load_file(folder / SAFETENSORS_WEIGHTS_NAME)
    except (OSError, ValueError, AttributeError, SafetensorError) as error:
        raise InputError(
            f"{folder}: cannot be read ({error}). Save the adapter with `save_pretrained`, as "
            "safetensors."
        ) from None
    # A classifier's head has no class names to match a task's by.
    kept = {
        k: v for k, v in weights.items() if k.split(".")[2:3] not in [[c] for c in _CLASSIFIERS]
    }
    if saved := config.get("modules_to_save"):
        config["modules_to_save"] = [name for name in saved if name not in _CLASSIFIERS] or None
    notice = f"{folder}: its classification head is not used." if len(kept) < len(weights) else None
    snapshot = Snapshot(add_prefix("adapter/default", kept), {"heads": {}, "peft_config": config})
    identity = digest(_sorted_lists(config), file_digest(folder / SAFETENSORS_WEIGHTS_NAME))
    return StartingPoint(snapshot, identity, notice)


def _sorted_lists(settings: dict[str, Any]) -> dict[str, Any]:
    """Sort each list, since PEFT writes its sets in any order."""
    return {k: sorted(v, key=str) if isinstance(v, list) else v for k, v in settings.items()}


def refuse_other_settings(method: Method, start: StartingPoint) -> None:
    """Raise `InputError` if the method's adapter settings differ from the saved adapter's."""
    kind, options = start.snapshot.adapter()
    saved = _sorted_lists(options.get("config", {}))
    found = str(saved.get("peft_type", kind)).lower()
    if method.adapter not in (found, kind):
        raise InputError(f"`start_from` holds a {found} adapter, not {method.adapter}.")
    if found == "lora":
        saved["alpha"] = saved["lora_alpha"] / saved["r"]
    for key, value in _sorted_lists(method.options.get("config", method.options)).items():
        if (actual := saved.get(_PEFT_NAMES.get(key, key))) != value:
            raise InputError(
                f"`{key}` is {value}, but the adapter in `start_from` has {actual}. Remove it."
            )
