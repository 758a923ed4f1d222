"""Read weights that were trained before: a saved adapter, or a stage of another run."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from curlora.checkpoints.adapter_files import peft_settings, read_adapter_weights
from curlora.checkpoints.base_names import other_base
from curlora.checkpoints.folders import added_tokens, is_stage
from curlora.checkpoints.mlx_adapters import TrainedLayers, as_peft, require_same_layout
from curlora.checkpoints.peft_adapter import refuse_untrainable
from curlora.checkpoints.saved_adapter import acts_in_forward
from curlora.checkpoints.snapshots import Snapshot
from curlora.config import Method
from curlora.data.amendments import retired_classes
from curlora.data.fingerprints import file_digest
from curlora.data.json_settings import read_settings
from curlora.data.model_files import ModelFiles
from curlora.data.saved_weights import ADAPTER_CONFIG, folder_of, is_mlx_file
from curlora.errors import InputError
from curlora.findings.wording import make_finding
from curlora.hashing import digest
from curlora.model.encoder import head_modules
from curlora.model.ridge import RidgeHead
from curlora.model.tensors import Tensors, add_prefix, strip_prefix
from curlora.names import format_names
from curlora.store.finding_records import Finding
from curlora.store.folder import STAGE_WEIGHTS, RunFolder

_CLASSIFIERS = ("score", "classifier")
_NOT_FOR_TEXT = re.compile(r"visual|vision|audio|multi_modal")
_PEFT_NAMES = {"rank": "r"}


@dataclass(frozen=True)
class StartingPoint:
    """Weights that were trained before, their digest, and what to tell the user about them."""

    snapshot: Snapshot
    digest: str
    notices: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)


def read_starting_point(path: Path, base: ModelFiles, shown: str | None = None) -> StartingPoint:
    """Read a saved adapter or a stage of a run, and return its weights as a `StartingPoint`.

    Args:
        path: The adapter's or stage's folder, or one of MLX-LM's files.
        base: The model that the weights will be loaded on.
        shown: The name to use in notices and findings. By default the path.
    """
    if is_stage(path):  # first, since a repaired stage is in both forms
        return _from_stage(path, base)
    if (folder_of(path) / ADAPTER_CONFIG).is_file():
        return _from_adapter(path, base, shown or str(path))
    raise InputError(
        f"{path}: holds no saved weights. Give a folder with an {ADAPTER_CONFIG}, or a stage of a "
        "run, such as DIR/runs/lora-16-seed0/stage-2."
    )


def refuse_other_settings(method: Method, start: StartingPoint) -> None:
    """Raise `InputError` unless `method` can continue training the saved adapter `start`.

    The adapter must be of the method's type, be trainable here, and match each of the method's
    options, such as the rank.
    """
    kind = start.snapshot.kind
    saved = _sorted_lists(start.snapshot.notes["peft_config"] or {})
    found = str(saved.get("peft_type", kind)).lower()
    if method.adapter not in (found, kind):
        raise InputError(f"`start_from` holds a {found} adapter, not {method.adapter}.")
    if saved:
        refuse_untrainable(saved["peft_type"])
    if acts_in_forward(saved):
        raise InputError("`start_from` holds an activated LoRA, which can only be evaluated.")
    if found == "lora":
        saved["alpha"] = saved.get("lora_alpha", 8) / (saved.get("r") or 8)  # PEFT's defaults
    for key, value in _sorted_lists(method.options.get("config", method.options)).items():
        actual = saved.get(_PEFT_NAMES.get(key, key))
        if actual != value:
            raise InputError(
                f"`{key}` is {value}, but the adapter in `start_from` has {actual}. Remove it."
            )


def _from_stage(folder: Path, base: ModelFiles) -> StartingPoint:
    """Read the weights of a run's stage, without its strategy state.

    Raises `InputError` if the run used another base model, or has one adapter for each task.
    """
    manifest = RunFolder(folder.absolute().parent.parent.parent).manifest()
    if manifest and manifest.model and not base.is_revision(manifest.model.revision):
        raise InputError(
            f"{folder}: was trained on another model ({manifest.model.name}, revision "
            f"{manifest.model.revision}). Use that model."
        )
    stored = Snapshot.read(folder / STAGE_WEIGHTS)
    if strip_prefix("strategy/isolated", stored.tensors):
        raise InputError(f"{folder}: holds an adapter for each task. Export one, and give that.")
    try:
        stored.require_loadable()
    except InputError as error:
        raise InputError(f"{folder}: {error}") from None
    tensors = {
        k: v for k, v in stored.tensors.items() if not k.startswith(("strategy/", "update/"))
    }
    start, key = Snapshot(tensors, stored.notes), file_digest(folder / STAGE_WEIGHTS)
    for name, head in start.heads().items():
        retired = retired_classes(name, manifest.amendments if manifest else ())
        if retired and not isinstance(head, RidgeHead):  # whose sums no other method goes on from
            served = head.without(retired)
            start = start.with_head(name, served.classes, served.state())
            key = digest(key, served.classes)
    return StartingPoint(start, key)


def _from_adapter(path: Path, base: ModelFiles, shown: str) -> StartingPoint:
    """Read a PEFT or MLX-LM adapter, noting any added tokens or a different base model."""
    folder = folder_of(path)
    file, weights = read_adapter_weights(path)
    recorded = read_settings(folder / ADAPTER_CONFIG)
    if not is_mlx_file(file):
        start = _from_peft(file, recorded, weights, base)
    elif recorded.get("fine_tune_type") == "full":
        require_same_layout(file, base)
        layers = TrainedLayers(add_prefix("adapter", weights), Snapshot.empty().notes)
        start = StartingPoint(layers, file_digest(file))
    else:
        start = _from_peft(file, *as_peft(file, recorded, weights, base), base)
    notices = list(start.notices)
    findings = []
    added = added_tokens(folder, base)
    if added:
        notices.append(added)
    other = other_base(recorded, folder, base)
    if other and other.is_different:
        findings.append(make_finding("other-base", f"{shown}: {other.message}"))
    elif other:
        notices.append(other.message)
    return replace(start, notices=[f"{shown}: {notice}" for notice in notices], findings=findings)


def _from_peft(
    file: Path, recorded: dict[str, Any], weights: Tensors, base: ModelFiles
) -> StartingPoint:
    """Build a `StartingPoint` from a PEFT config and weights, dropping any classification head."""
    config, unknown = peft_settings(file.parent, recorded)
    if "use_dora" not in config and any("lora_magnitude_vector" in key for key in weights):
        config["use_dora"] = True  # torchtune leaves it out
    # A classifier's head has no class names to match a task's by.
    heads = (*_CLASSIFIERS, *(head_modules(base.encoder) if base.encoder else ()))
    prefixes = tuple(f"base_model.model.{path}." for path in heads)
    kept = {key: tensor for key, tensor in weights.items() if not key.startswith(prefixes)}
    saved = config.get("modules_to_save")
    if saved:
        endings = {*heads, *(path.rpartition(".")[2] for path in heads)}
        config["modules_to_save"] = [name for name in saved if name not in endings] or None
    notices = []
    if len(kept) < len(weights):
        notices.append("its classification head is not used.")
    if unknown:
        notices.append(
            f"this PEFT does not know its settings {format_names(unknown)}. They are turned off "
            "or only concern training, so they change nothing."
        )
    if any(map(_NOT_FOR_TEXT.search, kept)):
        notices.append("its weights for images or sound are not used.")
    return StartingPoint(
        Snapshot(add_prefix("adapter/default", kept), {"heads": {}, "peft_config": config}),
        digest(_sorted_lists(config), file_digest(file)),
        notices,
    )


def _sorted_lists(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings with each list sorted, since PEFT writes its sets in any order."""
    return {k: sorted(v, key=str) if isinstance(v, list) else v for k, v in settings.items()}
