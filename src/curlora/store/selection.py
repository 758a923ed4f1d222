"""Which run and stage `--method`, `--seed`, `--order` and `--stage` mean."""

from collections.abc import Sequence

from curlora.errors import InputError, suggest
from curlora.store.types import RunInfo


def runs_of(
    runs: Sequence[RunInfo], method: str | None, seed: int | None, order: int | None
) -> list[RunInfo]:
    """The runs of one method, which may go unnamed if it is the only one besides the controls."""
    names = list(dict.fromkeys(run.method for run in runs))
    adapters = {run.method: run.settings.get("adapter") for run in runs}
    controls = {run.method for run in runs if run.traits.is_control}
    if method is None:
        found = [name for name in names if name not in controls] or names
    else:
        found = [method] if method in names else [n for n in names if adapters[n] == method]
    if not found:
        raise InputError(f'--method: there is no "{method}". {suggest(str(method), names)}')
    if len(found) > 1:
        raise InputError(f"Several methods fit: {', '.join(found)}. Name one with --method.")
    chosen = [run for run in runs if run.method == found[0]]
    for key, wanted in (("seed", seed), ("order", order)):
        there = dict.fromkeys(getattr(run, key) for run in chosen)
        if wanted is not None and wanted not in there:
            choices = ", ".join(map(str, there))
            raise InputError(f"--{key}: {found[0]} has no {key} {wanted}. Choose from: {choices}.")
        chosen = [run for run in chosen if wanted in (None, getattr(run, key))]
    return chosen


def stage_number(run: RunInfo, stage: str | int | None) -> int:
    """By a task's name, or by number: 0 is before training. By default the last."""
    if stage is None:
        return len(run.stages)
    names = {
        name: number
        for number, planned in enumerate(run.stages, start=1)
        for name in filter(None, (planned.title, *planned.tasks))
    }
    if isinstance(stage, str) and stage in names:
        return names[stage]
    if str(stage).isdecimal() and int(stage) <= len(run.stages):
        return int(stage)
    raise InputError(
        f'--stage: there is no "{stage}". Give a number from 0 to {len(run.stages)}, or one of: '
        f"{', '.join(names)}."
    )
