"""The results of measuring one model, which `compare` turns into verdicts."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from curlora.data.examples import Split
from curlora.diff.suite import Suite
from curlora.store.diff_records import DiffInfo, Style
from curlora.store.finding_records import Finding
from curlora.store.manifest import TaskInfo
from curlora.store.measurements import Drift, Predictions


@dataclass
class Measurement:
    """What one model did on a suite.

    Args:
        info: Describes the suite's prompts and texts, and names the base model.
        tasks: Describes the suite's checks, benchmarks and tasks.
        predictions: The scored rows of each of those, by its name.
        drift: The drift from the base model on the prompts, and on each text.
        problem: Why nothing could be measured, if the model's outputs are not finite.
        is_complete: False if some of the suite has yet to be measured.
        is_adapter: Whether the model is an adapter, and not a whole model.
        location: Where the model is saved, as the user gave that.
        findings: What was found wrong with the model's files or, for the base, with the suite.
        references: For the base model, its next-token distributions on the prompts and on each
            text. `measure` needs them to compute a fine-tune's drift.
        suite: For the base model, the suite as it was fitted to what that model can do.
        inputs: For the base model, the rows of each check, benchmark and task.
        weights: What was seen in the model's weights, if they were looked at.
        style: For a fine-tune, the greetings and sign-offs that were found in its answers.
        suspects: The kinds of request on which a search found it far from the base, unconfirmed.
        refused: For a server, each part that is not measured, with the error that it answered.
    """

    info: DiffInfo
    tasks: Sequence[TaskInfo]
    predictions: dict[str, Predictions] = field(default_factory=dict)
    drift: dict[str, Drift] = field(default_factory=dict)
    problem: str | None = None
    is_complete: bool = True
    is_adapter: bool = False
    location: str | None = None
    findings: Sequence[Finding] = ()
    references: dict[str, Any] = field(default_factory=dict)
    suite: Suite | None = None
    inputs: dict[str, Split] = field(default_factory=dict)
    weights: Any = None
    style: Style = field(default_factory=Style)
    suspects: Sequence[str] = ()
    refused: dict[str, str] = field(default_factory=dict)
