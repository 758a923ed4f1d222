"""Compare a whole model's config.json and generation_config.json with its base model's."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from transformers import GenerationConfig

from curlora.data.model_files import ModelFiles
from curlora.findings.wording import join_words, make_finding
from curlora.model.loading import load_config
from curlora.store.finding_records import Concern, Finding

# These change nothing that a model computes when it generates, or have findings of their own.
_HARMLESS = re.compile(
    r"^_|^(output|return)_|(_token_id|dtype|_version|_loss_coef|_label|2label|2id)$|dropout|pdrop"
    r"|^(architectures|auto_map|use_cache|initializer_range|vocab_size|quantization_config"
    r"|pretraining_tp|problem_type|task_specific_params|gradient_checkpointing|transformers.js.*)$"
)
# The effect of these may show only in longer texts than any that are asked.
_ABOUT_CONTEXT = re.compile("rope|rotary|position|window|n_ctx|seq_len|layer_types")

# Transformers' defaults for the generation settings that change a reply.
_DECODING = {
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "min_new_tokens": None,
    "min_length": 0,
    "suppress_tokens": None,
    "begin_suppress_tokens": None,
    "bad_words_ids": None,
    "sequence_bias": None,
    "exponential_decay_length_penalty": None,
}
_SAMPLING = {"do_sample": False, "temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": None}
_LIMITS = {"max_new_tokens", "max_length"}
_KNOWN = GenerationConfig().to_dict().keys()
_HARMLESS_IN_GENERATION = re.compile(
    r"^_|^(output|return)_|^(bos|eos|pad|decoder_start)_token_id$|cache|compile|_version$|assistant"
)
_DEFAULT_LENGTH = 20  # which some versions of Transformers write out
SHORT_LIMIT = 256
"""A limit on new tokens below this cuts ordinary answers off."""

_Changes = dict[str, tuple[Any, Any]]
"""Each changed setting's own value, and the base model's."""


@dataclass(frozen=True)
class ChangedSettings:
    """The generation settings that a fine-tune is measured with, since its base has others.

    Args:
        decoding: Those that change a greedy reply too, such as `repetition_penalty`.
        sampling: Its `temperature`, `top_k`, `top_p` and `min_p`, if it samples above 1.
        stop: Its `stop_strings`.
    """

    decoding: dict[str, Any] = field(default_factory=dict)
    sampling: dict[str, Any] = field(default_factory=dict)
    stop: list[str] = field(default_factory=list)


def changed_settings(
    own: ModelFiles, base: ModelFiles, title: str
) -> tuple[ChangedSettings, list[Finding]]:
    """Return the generation settings to measure a whole model with, and `config-differs` findings.

    Args:
        own: The fine-tune's files.
        base: The base model's files.
        title: What reports call the fine-tune.
    """
    findings = []

    def add(file: str, changes: _Changes, consequence: str) -> Finding:
        listed = join_words(
            [
                f"{key} is {json.dumps(new)} (base: {json.dumps(old)})"
                for key, (new, old) in changes.items()
            ]
        )
        return make_finding(
            "config-differs", f"{title}: in its {file}, {listed}. {consequence}", title
        )

    # As Transformers reads them, so that a default counts the same whether or not it is written.
    changes = _changes(load_config(own).to_dict(), load_config(base).to_dict())
    if any(map(_ABOUT_CONTEXT.search, changes)):
        consequence = (
            "That may do harm in longer texts than were asked. If you meant it, give as --base a "
            "copy of the base with the same setting."
        )
        findings.append(add("config.json", changes, consequence).with_status("inconclusive"))
    elif changes:
        findings.append(add("config.json", changes, "It was measured so.").with_status("moved"))

    mine, theirs = generation_settings(own), generation_settings(base)
    changes = {}
    for key in mine | theirs:
        pair = (mine.get(key), theirs.get(key))
        is_unset = None in pair and all(value in (None, 0, 1) for value in pair)
        if pair[0] != pair[1] and not is_unset:
            changes[key] = pair
    limit = _length_limit(mine)
    status: Concern | None = "moved" if changes.keys() - _LIMITS else None
    consequence = "A plain `generate` will use that."
    if limit and limit < SHORT_LIMIT and limit != _length_limit(theirs):
        status, consequence = "broken", "A plain `generate` will cut its answers off."
    if changes:
        findings.append(add("generation_config.json", changes, consequence).with_status(status))

    decoding = {
        key: mine[key] for key in _DECODING if key in changes and mine[key] != _DECODING[key]
    }
    sampling = {}
    if changes.keys() & _SAMPLING and mine["do_sample"] and mine["temperature"] > 1:
        sampling = {key: mine[key] for key in _SAMPLING if key != "do_sample"}
    stop = changes.get("stop_strings", [None])[0] or []
    return ChangedSettings(decoding, sampling, [stop] if isinstance(stop, str) else stop), findings


def generation_settings(files: ModelFiles) -> dict[str, Any]:
    """Return the settings that `generate` would use, with its defaults for the common ones."""
    defaults = _DECODING | _SAMPLING
    saved = files.read_json("generation_config.json")
    if not files.find("generation_config.json"):
        saved = {key: files.config.get(key) for key in (*defaults, *_LIMITS)}
    if saved.get("max_length") == _DEFAULT_LENGTH:
        saved = saved | {"max_length": None}
    return defaults | {
        key: value
        for key, value in saved.items()
        if value is not None and key in _KNOWN and not _HARMLESS_IN_GENERATION.search(key)
    }


def _length_limit(settings: Mapping[str, Any]) -> int | None:
    """Return the limit on a reply's length that `generate` would apply, if one is set."""
    limit = settings.get("max_new_tokens") or settings.get("max_length")
    return limit if isinstance(limit, int) else None


def _changes(own: Mapping[str, Any], base: Mapping[str, Any]) -> _Changes:
    """Return the settings that differ between two configurations, nested ones included.

    A setting that the architecture reads has a value in both. One that only one of them has was
    added by some tool, and is ignored.
    """
    changes: _Changes = {}
    for key in dict.fromkeys([*base, *own]):
        new, old = own.get(key), base.get(key)
        if new == old or _HARMLESS.search(key):
            continue
        if isinstance(new, dict) and isinstance(old, dict):
            changes |= {f"{key}.{inner}": pair for inner, pair in _changes(new, old).items()}
        elif key in own and key in base:
            changes[key] = (new, old)
    return changes
