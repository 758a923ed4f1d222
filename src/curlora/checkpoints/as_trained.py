"""Choose how to load a base model: as the user says, or else as its fine-tunes were trained."""

from collections.abc import Sequence
from pathlib import Path

from curlora.checkpoints.folders import is_adapter, is_stage
from curlora.checkpoints.trained_on import trained_quantisation
from curlora.checkpoints.trainer_folders import Say
from curlora.config import ModelSettings
from curlora.config.load_options import LoadOptions
from curlora.config.schema import MIXED
from curlora.data.model_files import ModelFiles, find_model
from curlora.errors import InputError
from curlora.findings.wording import make_finding
from curlora.model.hardware import choose_device, choose_dtype, refuse_slow_dtype
from curlora.model.memory import fits_in_memory
from curlora.store.finding_records import Finding


def as_trained(
    base: ModelFiles, tuned: Sequence[str], options: LoadOptions, say: Say
) -> ModelFiles:
    """Return a base model's files, with the settings that it and its fine-tunes are loaded by.

    Args:
        base: The base model. For a run's stage, it has that run's settings.
        tuned: The folders or Hub ids of the fine-tunes.
        options: What the user asked for, which overrides all else.
        say: Called with a notice about each choice that the fine-tunes' files decided.
    """
    device = choose_device(options.device)
    if options.device_map and device.type == "cpu":
        raise InputError("--device-map has no effect without a GPU. Remove it.")
    whole = [name for name in tuned if not (is_adapter(name) or is_stage(Path(name).expanduser()))]
    settings = base.settings
    base = base.with_settings(
        dtype=settings.dtype if options.dtype == "auto" else options.dtype,
        quantize=_quantisation(base, tuned, whole, options, say),
        device_map=options.device_map or settings.device_map,
        trust_remote_code=options.trust_remote_code or settings.trust_remote_code,
        chat_template_kwargs=settings.chat_template_kwargs | options.chat_template_kwargs,
    )
    refuse_slow_dtype(options.dtype, device)
    if options.dtype == MIXED and base.settings.quantize:
        raise InputError(
            f"--dtype {MIXED} does not work on a quantised base. Give --quantize none."
        )
    if base.settings.dtype != "auto" or choose_dtype("auto", device) == "float32":
        return base
    # A GPU's bfloat16 would round away a small update that was saved in another precision.
    precisions = {find_model(ModelSettings(name=name), Path()).saved_dtype for name in whole}
    if precisions <= {"bfloat16"}:
        return base
    exact = precisions.pop() if len(precisions) == 1 else "float32"
    return base.with_settings(dtype=exact) if fits_in_memory(base, device, exact) else base


def precision_findings(
    tuned: ModelFiles, base: ModelFiles, dtype: str, title: str
) -> list[Finding]:
    """Return the findings on a whole model whose drift includes more than its training.

    Args:
        tuned: The whole model.
        base: Its base model.
        dtype: The precision that both are loaded in.
        title: What reports call the model.
    """
    if base.stays_quantised and not tuned.saved_quantisation:
        evidence = (
            f"{title}: is not quantised, and its base is. Its drift includes that difference."
        )
        return [make_finding("base-quantised", evidence, title).with_status("inconclusive")]
    if tuned.saved_quantisation and not base.saved_quantisation:
        evidence = (
            f"{title}: is quantised, and its base is not. Its drift includes that difference."
        )
        return [make_finding("model-quantised", evidence, title)]
    loaded = "bfloat16" if dtype == MIXED else dtype
    if loaded not in ("float32", tuned.saved_dtype):
        evidence = f"{title}: is saved in {tuned.saved_dtype}, and was measured in {loaded}."
        return [make_finding("measured-rounded", evidence, title)]
    return []


def _quantisation(
    base: ModelFiles, tuned: Sequence[str], whole: list[str], options: LoadOptions, say: Say
) -> str | None:
    """Return the `quantize` setting of the base model."""
    if options.quantize == "none":
        return None
    if options.quantize != "auto":
        if base.saved_quantisation:
            raise InputError(f"--quantize: {base.settings.name} is quantised already. Remove it.")
        if whole:
            raise InputError(
                f"--quantize: {whole[0]} is a whole model, so the rounding would count as its "
                "damage. To save memory, give --dtype bfloat16, or --device-map auto."
            )
        return options.quantize
    if base.saved_quantisation:
        return base.settings.quantize
    found = [trained_quantisation(name, say) if is_adapter(name) else None for name in tuned]
    recorded = next(filter(None, found), None)
    of_run = base.settings.quantize
    if not (recorded or (of_run and whole)):
        return of_run
    kind, file = recorded or (str(of_run), "The stage's run")
    if whole or any((each[0] if each else of_run) != kind for each in found):
        say(
            f"{file} shows a QLoRA. It is measured on the base as that is saved, since the other "
            "models need it so. To measure it as it was trained, give it alone."
        )
        return None
    say(
        f"{file} shows a QLoRA, so the base is quantised to {kind}, as in training. If it will be "
        "served on the base as that is saved, give --quantize none."
    )
    return kind
