"""Select the runs and the stage that a user names, as with `--method` and `--stage`."""

from collections.abc import Sequence

from curlora.config.naming import matching_methods
from curlora.errors import InputError, suggest
from curlora.store.run_records import RunInfo


def select_runs(
    runs: Sequence[RunInfo], method: str | None, seed: int | None, order: int | None
) -> list[RunInfo]:
    """Return the runs of one method. Raise `InputError` if no method, or several, match.

    Args:
        runs: All the runs in a folder.
        method: A name as `curlora run --method` takes it. None means the only method besides
            the controls.
        seed: Only this seed, or None for all.
        order: Only this task order, or None for all.
    """
    names = list(dict.fromkeys(run.method for run in runs))
    if method is None:
        found = list(dict.fromkeys(r.method for r in runs if not r.traits.is_control)) or names
    else:
        found = matching_methods(method, {r.method: (r.family, r.settings) for r in runs})
    if not found:
        raise InputError(f'--method: there is no "{method}". {suggest(str(method), names)}')
    if len(found) > 1:
        raise InputError(f"Several methods fit: {', '.join(found)}. Name one with --method.")
    chosen = [run for run in runs if run.method == found[0]]
    for key, wanted in (("seed", seed), ("order", order)):
        available = dict.fromkeys(getattr(run, key) for run in chosen)
        if wanted is not None and wanted not in available:
            choices = ", ".join(map(str, available))
            raise InputError(f"--{key}: {found[0]} has no {key} {wanted}. Choose from: {choices}.")
        chosen = [run for run in chosen if wanted in (None, getattr(run, key))]
    return chosen


def stage_number(run: RunInfo, stage: str | int | None) -> int:
    """Return the number of a stage of `run`, or raise `InputError` if there is no such stage.

    Args:
        run: The run's plan.
        stage: A task that the stage trained, a checkpoint's title, or a number. None means the
            last.
    """
    if stage is None:
        return len(run.stages)
    names = {}
    for number, planned in enumerate(run.stages, start=1):
        for name in (planned.title, *planned.tasks):
            if name:
                names[name] = number
    if isinstance(stage, str) and stage in names:
        return names[stage]
    if str(stage).isdecimal() and int(stage) <= len(run.stages):
        return int(stage)
    raise InputError(
        f'--stage: there is no "{stage}". Give a number from 0 to {len(run.stages)}, or one of: '
        f"{', '.join(names)}."
    )
