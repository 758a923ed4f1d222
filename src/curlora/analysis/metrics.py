"""The continual-learning metrics of one run. One that is undefined is None, never 0."""

from collections.abc import Callable, Iterable

from curlora.analysis.readings import Reading, mean_of, minus
from curlora.analysis.trajectory import Runs, Trajectory

Measure = Callable[[Trajectory], Reading | None]

DEFINITIONS = {
    "average_score": "mean over j of S[T][j]",
    "learning_score": "mean over j of S[j][j]",
    "backward_transfer": "mean over j < T of S[T][j] - S[j][j]",
    "forgetting": "mean over j < T of (max over j <= i < T of S[i][j]) - S[T][j]",
    "perplexity_ratio": "final / initial",
    "forward_transfer": "mean over j > 1 of S[j-1][j] - S[0][j], for tasks that need no head",
    "intransigence": "mean over j of the joint run's score on j - S[j][j]",
}
"""S[i][j] is the score on task j after training task i, of T tasks."""


def run_metrics(run: Trajectory, joint: Runs = ()) -> dict[str, Reading | None]:
    """Every metric of a finished run. The perplexity ratio is given as its logarithm."""
    if run.info.status != "done":
        return dict.fromkeys(DEFINITIONS)
    return {
        "average_score": average_score(run),
        "learning_score": learning_score(run),
        "backward_transfer": backward_transfer(run),
        "forgetting": forgetting(run),
        "perplexity_ratio": log_perplexity_ratio(run, run.texts[0]) if run.texts else None,
        "forward_transfer": forward_transfer(run),
        "intransigence": intransigence(run, joint),
    }


def average_score(run: Trajectory) -> Reading | None:
    return _mean(run.score(task, "final") for task in run.info.tasks)


def learning_score(run: Trajectory) -> Reading | None:
    return None if run.is_joint else score_when_learned(run)


def score_when_learned(run: Trajectory) -> Reading | None:
    """The learning score, which for a joint run is its average score."""
    return _mean(run.score(task, "learned") for task in run.info.tasks)


def untrained_score(run: Trajectory) -> Reading | None:
    return _mean(run.score(task, 0) for task in run.info.tasks)


def change_since_learned(run: Trajectory, task: str) -> Reading | None:
    """None for the last task. One that is never trained counts from the untrained model."""
    if run.stage_number("learned", task) == run.last:
        return None
    return minus(run.score(task, "final"), run.score(task, "learned"))


def backward_transfer(run: Trajectory) -> Reading | None:
    return _mean(change_since_learned(run, task) for task in _earlier_tasks(run))


def forgetting(run: Trajectory) -> Reading | None:
    def fall_from_best(task: str) -> Reading | None:
        scores = (run.score(task, stage) for stage in range(run.learned_at[task], run.last))
        best = max(filter(None, scores), key=lambda score: score.value, default=None)
        return minus(best, run.score(task, "final"))

    return _mean(map(fall_from_best, _earlier_tasks(run)))


def forward_transfer(run: Trajectory) -> Reading | None:
    return _mean(
        minus(run.score(task, stage - 1), run.score(task, 0))
        for task, stage in run.learned_at.items()
        if stage > 1 and run.score(task, 0)
    )


def intransigence(run: Trajectory, joint: Runs) -> Reading | None:
    """Against the joint runs with this run's seed, or all of them if none has it."""
    same_seed = [other for other in joint if other.info.seed == run.info.seed]
    return minus(_mean(map(average_score, same_seed or joint)), learning_score(run))


def log_perplexity_ratio(run: Trajectory, text: str) -> Reading | None:
    if run.last == 0:
        return None
    return minus(run.log_perplexity(text, "final"), run.log_perplexity(text, 0))


def _earlier_tasks(run: Trajectory) -> list[str]:
    return [task for task, stage in run.learned_at.items() if stage < run.last]


def _mean(readings: Iterable[Reading | None]) -> Reading | None:
    """None if any is missing: a mean of the rest would be another metric."""
    listed = list(readings)
    known = [reading for reading in listed if reading]
    return mean_of(known) if known and len(known) == len(listed) else None
