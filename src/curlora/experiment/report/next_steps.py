"""Suggest what to do after a report, as commands to paste."""

from collections.abc import Iterator
from itertools import chain, product
from pathlib import Path

from curlora.experiment.analysis.comparisons import Question
from curlora.experiment.analysis.study import MethodRuns
from curlora.experiment.report.report import Report
from curlora.render.steps import Step, suggest_step
from curlora.stats.paired_test import SMALL
from curlora.store.folder import RunFolder


def next_steps(report: Report) -> list[Step]:
    """Return the commands that a report suggests running next, the most pressing first.

    They may train more runs, or gate, export or diff the method with the best average score. A
    report on several folders only suggests reporting on each.
    """
    if len(report.folders) != 1:
        return [
            suggest_step(f"For what to do about {folder}:", "report", folder)
            for folder in report.folders
        ]
    folder = report.folders[0]
    study = report.study
    unfit = {f.method for f in report.results.findings if f.code == "old-classes-dropped"}
    finished = (m for m in study.main_methods if m.done and m.name not in unfit)
    methods = [method for method in finished if not method.is_control or _is_ridge(method)]
    best = max(methods, key=lambda method: _average_score(report, method), default=None)
    trained_here = all(map(study.is_trained_here, study.methods))
    steps = list(_more_training(report, folder, best)) if trained_here else []
    if not best:
        return steps
    flags = _limit_flags(report, best)
    if flags:
        if report.manifest.shard:
            flags += ["--seed", best.done[0].info.seed]
        elif len(best.runs) > 1:
            flags.append("--every-run")
        reason = f"To hold {best.name} to limits of your choice, as a release would:"
        steps.append(suggest_step(reason, "gate", folder, "--method", best.name, *flags))
    needs_code = any(stage.info and stage.info.needs_code for stage in best.done[0].record.stages)
    if trained_here and not (best.done[0].info.own_scoring or needs_code):
        is_encoder = bool(report.manifest.model and report.manifest.model.is_encoder)
        is_whole = best.settings.get("adapter") == "full" or best.done[0].has_start
        form = []
        if is_whole or is_encoder or _is_ridge(best):
            form += ["--format", "merged"]
        if _has_head_bias(best) and not is_encoder:
            form.append("--no-head")
        reason = f"To write {best.name} for your own code to load:"
        steps.append(suggest_step(reason, "export", folder, "--method", best.name, *form))
        if not (is_encoder or best.is_control or best.done[0].info.traits.is_isolated):
            stage = RunFolder(folder).stages(best.done[0].info)[-1].path
            steps.append(
                suggest_step(f"To see what else {best.name} changed in the model:", "diff", stage)
            )
    return steps


def _more_training(report: Report, folder: Path, best: MethodRuns | None) -> Iterator[Step]:
    """Yield the `curlora run` commands that are worth trying next. A shard gets none.

    They finish incomplete runs, add a remedy to the best method, add a ridge head, or add seeds.
    """
    study = report.study
    families = [
        *dict.fromkeys(m.family if m.family in study.sweeps else m.name for m in study.methods)
    ]
    seeds = sorted({run.info.seed for run in study.runs})

    def again(reason: str, methods: list[str], seeds: list[int]) -> Step:
        # Each is named, since experiment.yaml has only those of the latest command.
        flags = [*product(["--method"], methods), *product(["--seed"], seeds)]
        return suggest_step(
            reason, "run", folder / "experiment.yaml", "--out", folder, *chain(*flags)
        )

    if report.manifest.shard:
        return
    if any(run.info.status in ("unfinished", "failed") for run in study.runs):
        yield again("To finish the runs that are not done:", families, seeds)
    if not best:
        return
    remedies = _remedies(report, best)
    adapter = best.settings.get("adapter")
    rank = f"-{best.settings['rank']}" if "rank" in best.settings else ""
    name = "+".join([f"{adapter}{rank}", *remedies])
    is_plain = best.name == f"{adapter}{rank}" and not best.done[0].has_start
    if remedies and is_plain and not best.is_control and name not in families:
        yield again(f"To try a remedy for what {best.name} lost:", [*families, name], seeds)
    had_classes = any(task.train is None and task.head for task in study.tasks.values())
    had_classes |= any(found.code == "old-classes-unwatched" for found in report.results.findings)
    if report.growing_heads and not (had_classes or any(map(_is_ridge, study.methods))):
        yield again(
            "To try a head that gains classes without old rows:", [*families, "ridge"], seeds
        )
    changes = (*report.comparisons("retention", best), *report.comparisons("perplexity", best))
    if len(seeds) < 3 or any(c.these_runs and c.verdict != c.these_runs.verdict for c in changes):
        more = [*seeds, seeds[-1] + 1, seeds[-1] + 2]
        yield again("To see how far this holds with other seeds:", families, more)


def _is_ridge(method: MethodRuns) -> bool:
    """Return whether a method is `ridge`, the one control that is also meant to be shipped."""
    return method.runs[0].info.is_ridge


def _has_head_bias(method: MethodRuns) -> bool:
    """Return whether a method sets `head_bias` for any task."""
    return any(each.get("head_bias") for each in method.settings.get("training", {}).values())


def _remedies(report: Report, method: MethodRuns) -> list[str]:
    """Return the strategies to add to a method: "replay" if it forgot, "anchor" if perplexity rose.

    Only confirmed changes of more than `SMALL` count.
    """

    def has_changed(question: Question, verdict: str, no_change: float) -> bool:
        tests = filter(None, (c.these_runs for c in report.comparisons(question, method)))
        return any(
            t.verdict == verdict and abs(t.estimate.value - no_change) > SMALL for t in tests
        )

    remedies = []
    if has_changed("retention", "lower", 0) and len(method.done[0].info.tasks) > 1:
        remedies.append("replay")
    if has_changed("perplexity", "higher", 1):
        remedies.append("anchor")
    return remedies


def _limit_flags(report: Report, method: MethodRuns) -> list[object]:
    """Return example `curlora gate` flags for the limits that a method's results can be held to."""
    flags: list[object] = []
    are_proportions = all(map(report.study.is_proportion, report.study.tasks))
    if report.comparisons("retention", method) and are_proportions:
        flags += ["--max-drop", 0.02]
    if report.classes(method):
        flags += ["--max-class-drop", 0.1]
    if report.comparisons("perplexity", method):
        flags += ["--max-perplexity-ratio", 1.05]
    return flags


def _average_score(report: Report, method: MethodRuns) -> float:
    """Return a method's average final score, or minus infinity if it has none."""
    found = report.study.metrics[method.name]["average_score"]
    return found.value if found else -float("inf")
