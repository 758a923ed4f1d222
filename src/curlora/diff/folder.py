"""Choose a diff's run folder, write measurements to it, and read them back.

On disk, a diff is one run. Its stage 0 is the base model, and each later stage is a fine-tune.
"""

import re
from collections.abc import Mapping, Sequence
from itertools import chain, count
from os import PathLike
from pathlib import Path
from urllib.parse import urlsplit

from curlora.config import file_name
from curlora.config.specs import EXTERNAL
from curlora.data.deployed_names import is_gguf, is_url
from curlora.data.examples import Example, Split
from curlora.diff.measurement import Measurement
from curlora.findings.wording import stored_findings
from curlora.hashing import digest
from curlora.store import files, ownership
from curlora.store.destinations import IN_MEMORY, is_made_for
from curlora.store.folder import RunFolder, StageFolder
from curlora.store.manifest import Manifest, Records
from curlora.store.measurements import Drift, Predictions
from curlora.store.run_records import PlannedStage, RunInfo, Status
from curlora.store.task_records import write_rows

RUN_ID = EXTERNAL.name


def diff_folder(out: str | PathLike[str] | None, models: Sequence[str]) -> RunFolder:
    """Return the folder that the user named, or else one under `runs` that no other model has.

    Args:
        out: The folder that the user named, if any.
        models: The fine-tunes' names. The last one gives the default folder its name.
    """
    if out is not None:
        return RunFolder(Path(out).expanduser())
    last = Path(models[-1]).expanduser().resolve()
    if models[-1].startswith(IN_MEMORY):
        names = ["diff-tuned"]
    elif is_url(models[-1]):
        address, _, served_model = models[-1].partition(" ")
        words = re.findall("[a-z0-9]+", f"{urlsplit(address).netloc} {served_model}".lower())
        names = [f"diff-{file_name('-'.join(words))}"]
    else:
        short = file_name(last.stem.lower() if is_gguf(last) else last.name)
        names = [f"diff-{short}", f"diff-{file_name(last.parent.name.lower())}-{short}"]
    numbered = (f"{names[-1]}-{number}" for number in count(2))
    folders = (RunFolder(Path("runs", name)) for name in chain(names, numbered))
    return next(folder for folder in folders if _is_free_for(folder, models))


def cache_folder(folder: RunFolder) -> Path:
    """Return where a diff caches the results that hold the user's text."""
    return folder.run_path(RUN_ID) / "cache"


def claim_files(folder: RunFolder, manifest: Manifest, models: int) -> None:
    """Raise `InputError` if a file of the user's is where a diff would write.

    Args:
        folder: The run folder.
        manifest: Says what is measured.
        models: How many fine-tunes there are.
    """
    base_stage = planned_stage(manifest)
    tuned_stages = [planned_stage(manifest) for _ in range(models)]
    run = _run_info([base_stage, *tuned_stages], "unfinished")
    diff_files = [folder.manifest_file, *folder.report_files, *folder.inputs_files(manifest)]
    ownership.claim(folder, [*diff_files, *folder.run_files(run)])


def planned_stage(manifest: Manifest, title: str | None = None) -> PlannedStage:
    """Return the plan of a stage that has yet to be measured. No stored file matches its keys."""
    sources = manifest.diff.sources if manifest.diff else []
    return PlannedStage(
        tasks=[],
        title=title,
        scores={task.name: "unmeasured" for task in manifest.tasks},
        drift={source.name: "unmeasured" for source in sources},
    )


def write_stage(
    folder: RunFolder, number: int, measurement: Measurement, title: str | None = None
) -> PlannedStage:
    """Write one model's results as a stage, and return the plan that describes that stage.

    Readers ignore the files until that plan has been passed to `write_index`.

    Args:
        folder: The run folder, which the caller has locked.
        number: The stage's number. 0 is the base model.
        measurement: The results.
        title: The fine-tune's name.
    """
    plan = PlannedStage(
        tasks=[],
        title=title,
        scores={name: _key_of(rows) for name, rows in measurement.predictions.items()},
        drift={name: _key_of(drift) for name, drift in measurement.drift.items()},
        problem=measurement.problem and f"{title}: {measurement.problem}",
    )
    stage = StageFolder(folder.run_path(RUN_ID) / f"stage-{number}", plan)
    ownership.claim(folder, stage.files())
    for item in plan.items:
        file = stage.evaluation_file(item)
        if item.kind == "drift":
            files.write_windows(file, measurement.drift[item.name], item.key)
        else:
            files.write_predictions(file, measurement.predictions[item.name], item.key)
    return plan


def write_inputs(folder: RunFolder, rows: Mapping[str, Split]) -> None:
    """Store the rows of each check, benchmark and task, given by its name."""
    for name, split in rows.items():
        write_rows(folder.inputs_file(name), split)


def write_index(
    folder: RunFolder, manifest: Manifest, stages: Sequence[PlannedStage], status: Status
) -> None:
    """Write run.json and the manifest, and then delete the stored files that they no longer name.

    Args:
        folder: The run folder, which the caller has locked.
        manifest: Describes the diff.
        stages: The plan of each stage, from the base model's.
        status: Whether every model has been measured.
    """
    earlier_files = folder.recorded_files()
    folder.write_run_info(_run_info(stages, status))
    files.write_record(folder.manifest_file, manifest.model_copy(update={"runs": [RUN_ID]}))
    ownership.delete(folder, set(earlier_files) - set(folder.recorded_files()))


def write_measurements(
    folder: RunFolder, manifest: Manifest, base: Measurement, tuned: Mapping[str, Measurement]
) -> None:
    """Replace a folder's results with a finished diff.

    Args:
        folder: The run folder, which the caller has locked.
        manifest: Describes the diff. What the measurements know of each model is added to it.
        base: The base model's results.
        tuned: Each fine-tune's, by its name.
    """
    info = base.info.model_copy()
    info.adapters = [name for name, model in tuned.items() if model.is_adapter]
    info.locations = {name: model.location for name, model in tuned.items() if model.location}
    findings = [finding for model in (base, *tuned.values()) for finding in model.findings]
    manifest = manifest.model_copy(update={"diff": info, "findings": findings})
    claim_files(folder, manifest, len(tuned))
    write_inputs(folder, base.inputs)
    stages = [write_stage(folder, 0, base)]
    for number, (name, measurement) in enumerate(tuned.items(), start=1):
        stages.append(write_stage(folder, number, measurement, name))
    write_index(folder, manifest, stages, "done")


def read_measurements(
    folder: RunFolder, records: Records
) -> tuple[Measurement, dict[str, Measurement]]:
    """Return the base model's measurement in a diff's records, and each fine-tune's by its name."""
    info, tasks, run = records.manifest.diff, records.manifest.tasks, records.runs[0]
    assert info
    base = Measurement(info, tasks, run.initial.predictions, run.initial.drift)
    base.findings = stored_findings(records)
    for task in tasks:
        table = files.read_table(folder.inputs_file(task.name), task.eval.digest)
        if table:
            rows = table.select(["id", "texts", "label", "roles"]).to_pylist()
            base.inputs[task.name] = Split([Example(**row, where="") for row in rows])
    tuned = {}
    for plan, stage in zip(run.info.stages, run.stages, strict=True):
        name = str(plan.title)
        tuned[name] = Measurement(
            info,
            tasks,
            stage.predictions,
            stage.drift,
            problem=plan.problem and plan.problem.partition(": ")[2],
            is_complete=all(item in stage for item in plan.items),
            is_adapter=name in info.adapters,
            location=info.locations.get(name),
            findings=[finding for finding in base.findings if finding.method == name],
        )
    base.findings = [finding for finding in base.findings if finding.method not in tuned]
    return base, tuned


def _is_free_for(folder: RunFolder, models: Sequence[str]) -> bool:
    """Return whether `folder` holds no results, or holds a diff of these same models."""
    return folder.kind is None or (folder.kind == "diff" and is_made_for(folder, models))


def _run_info(stages: Sequence[PlannedStage], status: Status) -> RunInfo:
    """Return the run.json of a diff, whose first stage is the base model."""
    return RunInfo(
        id=RUN_ID,
        method=EXTERNAL.name,
        seed=0,
        tasks=[],
        settings={"adapter": EXTERNAL.name},
        status=status,
        initial=stages[0],
        stages=list(stages[1:]),
    )


def _key_of(result: Predictions | Drift) -> str:
    """Hash a result, so that a file from an earlier diff is never read in its place."""
    if isinstance(result, Predictions):
        return digest(result.examples, result.predictions, result.gold, result.scores.tolist())
    return digest([None if part is None else part.tolist() for part in vars(result).values()])
