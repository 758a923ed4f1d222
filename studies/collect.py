"""Store a finished run folder's results in its study, with what `repair` and `diff` add to them.

python -m studies.collect chat runs/chat --repair lora-16 --diff
"""

import argparse
from dataclasses import replace
from pathlib import Path

import curlora
from curlora.checkpoints.finding import find_checkpoints
from curlora.config import load_experiment
from curlora.diff.results import Diff
from curlora.experiment.analysis.results import summarise
from curlora.experiment.analysis.study import Study
from curlora.experiment.api.prepare import prepare
from curlora.experiment.runner.resources import RunResources
from curlora.model.loading import quiet_libraries
from curlora.progress import Progress
from curlora.store.files import write_json
from curlora.store.folder import RunFolder
from curlora.store.run_records import RunRecord
from studies.results import StudyResults

REPAIRED = "+repair"


def collect(folder: RunFolder, study: Path, repaired: list[str], with_diff: bool) -> None:
    """Write the study's results.json.

    Args:
        folder: The finished runs. Repairs are kept beside it, and are not made twice.
        study: The study's folder.
        repaired: The methods whose runs also count once more, with their last stage repaired.
        with_diff: Compare each run's last weights with the base model.
    """
    records, work = folder.read(), folder.path.with_name(f"{folder.path.name}-after")
    if left := [run.info.id for run in records.runs if run.info.status not in ("done", "diverged")]:
        raise SystemExit(f"{folder.path}: finish these runs first: {', '.join(left)}.")
    records.runs.sort(key=lambda run: run.info.position)  # a folder has them as they were added
    adapted = [run for run in records.runs if not run.info.traits.is_control]
    weights = {run.info.id: folder.stages(run.info)[-1].path for run in adapted}
    for run in (run for run in adapted if run.info.method in repaired):
        wanted = work / run.info.id
        written = (path for path in (wanted, Path(f"{wanted}.not-mended")) if path.exists())
        out = next(written, None) or Path(curlora.repair(weights[run.info.id], out=wanted).out)
        records.runs.append(mended := _ending_with(out, run, folder))
        weights[mended.info.id] = out
    results = StudyResults(**dict(summarise(Study(records))))
    results.diff = _diff(weights, work / "diff") if with_diff else None
    write_json(study / "results.json", results)


def _diff(weights: dict[str, Path], out: Path) -> Diff:
    """Compare weights with the base model, each under its run's id in place of its path."""
    found = curlora.diff(list(weights.values()), out=out)
    ids = {model.name: run for model, run in zip(found.models, weights, strict=True)}
    for model in found.models:
        model.name = ids[model.name]
    for finding in found.findings:
        finding.message = finding.message.removeprefix(f"{finding.model}: ")
        finding.model = ids.get(finding.model)
    return found.model_copy(update={"recommended": None})


def _ending_with(weights: Path, run: RunRecord, folder: RunFolder) -> RunRecord:
    """Return a copy of a run whose last stage is measured again, with other weights."""
    experiment = load_experiment(folder.path / "experiment.yaml")
    session = prepare(experiment, folder, None, Progress())
    [method] = [each for each in experiment.methods if each.name == run.info.method]
    last = replace(run.stages[-1], predictions={}, dev={}, windows={})
    with quiet_libraries():
        resources = RunResources(session.files, session.inputs, "auto")
        [checkpoint] = find_checkpoints(resources, [str(weights)])
        evaluator = resources.evaluator(method, Progress())
        with resources.restored(checkpoint.weights) as learner:
            for item in run.info.stages[-1].items:
                last.of_kind(item)[item.name] = evaluator.run(learner, item)
    name = f"{method.name}{REPAIRED}"
    named = {"id": f"{run.info.id}{REPAIRED}", "method": name, "family": name}
    return replace(run, info=run.info.model_copy(update=named), stages=[*run.stages[:-1], last])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study")
    parser.add_argument("folder", type=RunFolder.open)
    parser.add_argument("--repair", action="append", default=[], metavar="METHOD")
    parser.add_argument("--diff", action="store_true")
    given = parser.parse_args()
    collect(given.folder, Path(__file__).with_name(given.study), given.repair, given.diff)
