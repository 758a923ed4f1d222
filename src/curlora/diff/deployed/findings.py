"""Collect the findings about one GGUF file or server, each with the remedy for its runtime."""

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from curlora.store.diff_records import Deployment
from curlora.store.finding_records import Answers, Concern, Finding


@dataclass
class Findings:
    """What has been found about one deployed model, in the order in which it was looked for.

    Args:
        name: What reports call the model.
        deployment: What is known of it. Whatever cannot be looked at is added to its `not_seen`.
        found: The findings so far.
        refused: Each request that a server failed on for no known cause, with its error.
    """

    name: str
    deployment: Deployment
    found: list[Finding] = field(default_factory=list)
    refused: dict[str, str] = field(default_factory=dict)

    def add(
        self,
        code: str,
        status: Concern | None,
        evidence: str,
        fault: str,
        examples: Sequence[Answers] = (),
        token: int | None = None,
    ) -> None:
        """Add a finding.

        Args:
            code: Its stable code.
            status: The best status that the model can have with it, if it limits that.
            evidence: What was seen, as a sentence that follows the model's name.
            fault: The table of remedies.toml that says what to do.
            examples: Rows that show it.
            token: The id of the token that the remedy names, if it names one.
        """
        remedies = _remedies()[fault]
        remedy = remedies.get(self.deployment.runtime) or remedies["any"]
        message = f"{self.name}: {evidence} {remedy.format(token=token)}"
        finding = Finding(code=code, method=self.name, message=message)
        self.found.append(finding.with_status(status, examples))

    def has(self, *codes: str) -> bool:
        """Return whether a finding with one of these codes makes the model broken."""
        return any(each.code in codes and each.status == "broken" for each in self.found)


@cache
def _remedies() -> dict[str, dict[str, str]]:
    return tomllib.loads(Path(__file__).with_name("remedies.toml").read_text(encoding="utf-8"))
