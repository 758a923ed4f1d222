"""Compare what a deployed model does by default, when it samples, with the reference's settings."""

from collections.abc import Mapping
from typing import Any

from curlora.diff.deployed.findings import Findings
from curlora.findings.wording import join_words
from curlora.store.finding_records import Concern
from curlora.targets.settings import SHORT_LIMIT

_PENALTIES = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}


def compare_sampling(
    findings: Findings, defaults: Mapping[str, float], reference: Mapping[str, Any]
) -> None:
    """Add `sampling-differs` if a request without settings is not sampled as the reference would.

    Nearly every server has defaults of its own, so only those that do harm affect the status.

    Args:
        findings: Collects the finding.
        defaults: The deployed model's default settings, by Transformers' names.
        reference: The reference's generation settings.
    """
    wanted = {key: reference.get(key, value) for key, value in _PENALTIES.items()}
    if reference["do_sample"]:
        wanted |= {key: reference[key] for key in ("temperature", "top_k", "top_p")}
    else:
        wanted["temperature"] = 0
    changed = {
        key: defaults[key]
        for key, value in wanted.items()
        if key in defaults and round(defaults[key], 3) != round(value, 3)
    }
    status: Concern | None = None
    if changed.keys() & _PENALTIES or changed.get("temperature", 0) > max(1, wanted["temperature"]):
        status = "moved"
    listed = [f"{key} {value:.3g} (reference: {wanted[key]:g})" for key, value in changed.items()]
    limit = defaults.get("max_new_tokens", 0)
    if 0 < limit < SHORT_LIMIT and limit != reference.get("max_new_tokens"):
        status = "broken"
        listed.append(f"at most {limit:.0f} tokens")
    if listed:
        evidence = f"a request without settings gets {join_words(listed)}."
        findings.add("sampling-differs", status, evidence, "sampling")
