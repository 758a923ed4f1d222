"""Compare a GGUF file's settings with its reference's configuration, which it is measured in."""

import math
from collections.abc import Iterator
from typing import Any

from curlora.diff.deployed.findings import Findings
from curlora.findings.wording import join_words
from curlora.targets.gguf_file import GgufFile

_SAME_AS = {
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_DEFAULT_ROPE_BASE = 10_000.0


def compare_config(findings: Findings, file: GgufFile, config: Any) -> None:
    """Report the settings with which llama.cpp would compute another model than the reference.

    Args:
        findings: Collects the findings.
        file: The GGUF file.
        config: The reference's Transformers configuration.
    """
    differences = [
        f"its `{key}` is {own:g} (reference: {wanted:g})"
        for key, own, wanted in _settings(file, config)
        if _is_number(own) and _is_number(wanted) and not math.isclose(own, wanted, rel_tol=1e-4)
    ]
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "llama3" and not file.has_tensor("rope_freqs.weight"):
        differences.append("it lacks Llama 3's RoPE scaling")
    if differences:
        findings.add("config-differs", "broken", f"{join_words(differences)}.", "config")
    length, wanted = file.setting("context_length"), getattr(config, "max_position_embeddings", 0)
    if length and length < wanted:
        evidence = f"its context is {length:,} tokens, and the reference's is {wanted:,}."
        findings.add("context-shorter", "moved", evidence, "config")


def _settings(file: GgufFile, config: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yield each setting's key, the file's value and the reference's. Either may be None."""
    for key, name in _SAME_AS.items():
        yield key, file.setting(key), getattr(config, name, None)
    rope = getattr(config, "rope_parameters", None) or {}
    base = file.setting("rope.freq_base") or _DEFAULT_ROPE_BASE
    yield "rope.freq_base", base, rope.get("rope_theta")
    if rope.get("rope_type") in ("default", "linear", "yarn"):
        factor = file.setting("rope.scaling.factor") or 1
        yield "rope.scaling.factor", factor, rope.get("factor") or 1


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)  # some architectures have a list, with one for each layer
