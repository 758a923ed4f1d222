"""A finding as it is stored and reported, with the rows that show it."""

from collections.abc import Sequence
from operator import not_
from typing import Literal

from pydantic import BaseModel, Field

Concern = Literal["broken", "moved", "inconclusive"]
"""Each status of a diff that is less than "intact", gravest first."""


class Answers(BaseModel):
    """A prompt, with a base model's answer and a fine-tune's and, for a task, the right one."""

    prompt: str
    base: str
    tuned: str
    right: str | None = Field(None, exclude_if=not_)


class Finding(BaseModel):
    """A problem or observation to report.

    Args:
        code: The kind of problem, such as "never-stops".
        method: The method or the fine-tune that it concerns, if any.
        task: The task that it concerns, if any.
        message: What was seen, and what to do about it.
        status: In a diff, the best status that the fine-tune can have with this finding.
        examples: In a diff, a few rows that show the problem.
    """

    code: str
    method: str | None = None
    task: str | None = None
    message: str
    status: Concern | None = Field(None, exclude_if=not_)
    examples: list[Answers] = Field([], exclude_if=not_)

    def with_status(self, status: Concern | None, examples: Sequence[Answers] = ()) -> "Finding":
        """Return a copy that has this `status`, and the first three of `examples`."""
        return self.model_copy(update={"status": status, "examples": list(examples[:3])})
