"""The study's results, as they are kept in outcomes.json. Reading them needs no torch."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from pydantic import BaseModel, TypeAdapter

from curlora.store.files import write_atomically

FILE = Path(__file__).with_name("outcomes.json")
PLAIN = "none"
LOWER_WEIGHT = "protect, lower weight"
FROM_CORDA = "protect, from CorDA"
OLD_RELEASE = "89ee8d9"
OLD_REPAIR = f"repair of {OLD_RELEASE}"
ROUNDING = 1e-9
"""A mean of shares that is exactly at an aim may come out this far beside it."""


class Audited(BaseModel):
    """What the audit found in one model.

    Args:
        score: The share of right answers on the task, or the log-likelihood of a token of them.
        later_score: The same, on fewer rows, where the task follows a general turn.
        kl: For each kind of request, the mean KL from the base along the base's answers, in nats.
        taken_over: For each kind, the share of replies that have the task's form, and the base's
            reply does not.
    """

    score: float
    later_score: float
    kl: dict[str, float]
    taken_over: dict[str, float]

    @property
    def damage(self) -> float:
        """The KL from the base on the worst kind of request."""
        return max(self.kl.values())

    @property
    def share_taken_over(self) -> float:
        """The share of all the audit's replies that the task has taken over."""
        return fmean(self.taken_over.values())


class Outcome(BaseModel):
    """One remedy, with one value of its main setting, on one task and seed.

    The plain fine-tune's figures are repeated in each, since a study that is resumed on another
    machine trains that model again, and gets a slightly different one in a different time.

    Args:
        task: The task's name.
        seed: The run's seed.
        remedy: The remedy's name.
        setting: The value of its main setting.
        audit: What the audit found.
        seconds: The time to train with the remedy or, if it comes afterwards, its own time.
        plain_seconds: The time of the plain fine-tune, on the same machine.
        plain_score: The plain fine-tune's score on the task.
        base_score: The base model's.
        verdict: The status that `curlora diff` gave. Only the defaults of `repair` and `protect`
            get one.
    """

    task: str
    seed: int
    remedy: str
    setting: float
    audit: Audited
    seconds: float
    plain_seconds: float
    plain_score: float
    base_score: float
    verdict: str | None = None

    @property
    def gain_kept(self) -> float:
        """The model's gain on the task, as a share of the plain fine-tune's."""
        return (self.audit.score - self.base_score) / (self.plain_score - self.base_score)


_OUTCOMES = TypeAdapter(list[Outcome])


def read_outcomes() -> list[Outcome]:
    """Return every outcome so far."""
    return _OUTCOMES.validate_json(FILE.read_bytes()) if FILE.exists() else []


def add_outcome(outcome: Outcome) -> None:
    """Add an outcome to the file."""
    write_atomically(
        FILE, _OUTCOMES.dump_json([*read_outcomes(), outcome], indent=1).decode() + "\n"
    )


def keeps_gain(outcomes: Sequence[Outcome]) -> bool:
    """Return whether the mean gain counts as equal to the plain fine-tune's, which is from 95%."""
    return fmean(each.gain_kept for each in outcomes) >= 0.95 - ROUNDING


def best_setting(outcomes: Sequence[Outcome]) -> float:
    """Return the setting with the least damage at an equal gain or, if none has that, most gain."""
    equal = [each for each in outcomes if keeps_gain([each])]
    if equal:
        return min(equal, key=lambda each: each.audit.damage).setting
    return max(outcomes, key=lambda each: each.gain_kept).setting
