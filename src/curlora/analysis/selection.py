"""The best setting of a sweep, judged on held-out training rows alone."""

from statistics import fmean

from pydantic import BaseModel

from curlora.analysis.trajectory import Runs, Trajectory, When


class Pick(BaseModel):
    family: str
    method: str
    metric: str
    dev_scores: dict[str, float | None]
    """By method. None for one that cannot be picked, as not all its runs finished."""


def pick_best(family: str, methods: dict[str, Runs], metric: str) -> Pick | None:
    """A tie goes to the setting that was listed first."""
    when: When = "learned" if metric == "learning_score" else "final"
    scores = {name: _dev_score(runs, when) for name, runs in methods.items()}
    known = {name: score for name, score in scores.items() if score is not None}
    if not known:
        return None
    best = max(known, key=known.__getitem__)
    return Pick(family=family, method=best, metric=metric, dev_scores=scores)


def _dev_score(runs: Runs, when: When) -> float | None:
    if any(run.info.status != "done" for run in runs):
        return None
    scores = [score for run in runs for score in _task_scores(run, when)]
    return fmean(scores) if scores else None


def _task_scores(run: Trajectory, when: When) -> list[float]:
    held_out = (run.evaluations[run.stage_number(when, t)].dev.get(t) for t in run.info.tasks)
    return [float(rows.scores.mean()) for rows in held_out if rows]
