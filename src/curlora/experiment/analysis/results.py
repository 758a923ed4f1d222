"""Define and compute `Results`, which the API returns and results.json stores."""

from collections import Counter

from pydantic import BaseModel

from curlora.data.amendments import Amendment
from curlora.experiment.analysis.classes import ClassChange, class_changes
from curlora.experiment.analysis.comparisons import Comparison, compare
from curlora.experiment.analysis.diagnosis import diagnose
from curlora.experiment.analysis.latest_task import LatestTask, latest_task
from curlora.experiment.analysis.refit import LossParts, advice, loss_parts
from curlora.experiment.analysis.shared_heads import ClassesSeen, classes_seen
from curlora.experiment.analysis.study import MethodRuns, Pick, Study
from curlora.stats.intervals import (
    Estimate,
    estimate_perplexity,
)
from curlora.stats.observations import Observation, observe_scores
from curlora.stats.paired import runs_by_stage
from curlora.stats.run_results import FolderResults, run_result
from curlora.store.run_records import Status


class MethodResult(BaseModel):
    """One method's results, averaged over its seeds.

    Args:
        method: The method's name.
        runs: How many of its runs have each status.
        metrics: Each metric over the finished runs; None where undefined.
        scores: The estimates for each task after each stage.
        perplexities: Each text's perplexity after each stage at which it was measured.
        classes: Each class's change in recall, largest fall first.
        classes_seen: For a head that gains classes, its accuracy over all classes so far, by stage.
        loss_parts: With `refit_heads`, what each task lost in its head and in the model.
        latest_task: For a head that is trained on and on, what the last task changed.
    """

    method: str
    runs: dict[Status, int]
    metrics: dict[str, Estimate | None]
    scores: list[Observation]
    perplexities: list[Observation]
    classes: list[ClassChange] = []
    classes_seen: list[ClassesSeen] = []
    loss_parts: list[LossParts] = []
    latest_task: LatestTask | None = None


class Results(FolderResults):
    """Everything that an experiment measured.

    Args:
        methods: One entry for each method, with 95% intervals.
        comparisons: Every paired test.
        picks: The best setting of each sweep, if `select` is set.
        amendments: What `curlora amend` has done, oldest first.
    """

    methods: list[MethodResult] = []
    comparisons: list[Comparison] = []
    picks: list[Pick] = []
    amendments: list[Amendment] = []


def summarise(study: Study) -> Results:
    """Compute all the results of a study.

    Args:
        study: The runs, finished or not.
    Returns:
        The contents of results.json.
    """
    comparisons = compare(study)
    results = Results(
        runs=[run_result(run, study.run_metrics[run]) for run in study.runs],
        findings=diagnose(study, comparisons),
        methods=[_method_result(study, method) for method in study.methods],
        comparisons=comparisons,
        picks=study.picks,
        amendments=study.manifest.amendments,
    )
    results.findings += [f for m in results.methods for f in advice(m.method, m.loss_parts)]
    results.keep_records(study.records)
    return results


def _method_result(study: Study, method: MethodRuns) -> MethodResult:
    """Return one method's entry in results.json: its metrics, scores, perplexities and classes."""
    perplexities = []
    for (order, stage, after), runs in runs_by_stage(method.shown):
        place = {"order": order, "stage": stage, "after": after}
        for text in runs[0].texts:
            perplexity = estimate_perplexity(runs, text, stage)
            if not perplexity:
                continue
            measures = {"perplexity": perplexity}
            short = estimate_perplexity(runs, text, stage, short=True)
            if short:
                measures["short_perplexity"] = short
            perplexities.append(Observation(**place, task=text, measures=measures))
    return MethodResult(
        method=method.name,
        runs=Counter(run.info.status for run in method.runs),
        metrics=study.metrics[method.name],
        scores=observe_scores(method.shown, study.tasks.values()),
        perplexities=perplexities,
        classes=class_changes(method.done, study.manifest.tasks),
        classes_seen=classes_seen(method.shown, study.manifest.tasks),
        loss_parts=loss_parts(method.done, study.manifest.tasks),
        latest_task=latest_task(method.done[0], study.manifest.tasks) if method.done else None,
    )
