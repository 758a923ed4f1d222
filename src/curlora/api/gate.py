"""`curlora.gate`."""

import math
from collections.abc import Mapping
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path

from curlora.analysis.gate import Gate, Side, Verdict
from curlora.analysis.statistics import Trajectory
from curlora.errors import InputError
from curlora.store.folder import RunFolder
from curlora.store.selection import runs_of, stage_number


def gate(
    folder: str | PathLike[str],
    *,
    max_drop: float | None = None,
    max_perplexity_ratio: float | None = None,
    min_scores: Mapping[str, float] | None = None,
    against: str | int | PathLike[str] | None = None,
    method: str | None = None,
    seed: int | None = None,
    order: int | None = None,
    stage: str | int | None = None,
) -> Verdict:
    """Judge one method's runs, over all their seeds and orders unless one is named.

    `against` is a stage of the same runs or another run folder. The verdict has `passed`, and
    `checks`, each with its `subject`, `limit`, `estimate` and `passed`.
    """
    limits = [max_drop, max_perplexity_ratio, *(min_scores or {}).values()]
    if all(limit is None for limit in limits):
        raise InputError("Give a limit: --max-drop, --max-perplexity-ratio or --min-score.")
    if not all(math.isfinite(limit) for limit in limits if limit is not None):
        raise InputError("A limit must be a finite number.")
    if against is not None and max_drop is None and max_perplexity_ratio is None:
        raise InputError("--against has no effect without --max-drop or --max-perplexity-ratio.")
    candidate = _side(RunFolder(Path(folder).expanduser()), method, seed, order, stage)
    baseline = None if against is None else _baseline(candidate, against)
    return Gate(candidate, baseline).judge(max_drop, max_perplexity_ratio, min_scores or {})


def _side(
    folder: RunFolder,
    method: str | None,
    seed: int | None = None,
    order: int | None = None,
    stage: str | int | None = None,
) -> Side:
    manifest = folder.require_manifest()
    infos = runs_of(folder.run_infos(manifest), method, seed, order)
    runs = [Trajectory(manifest, folder.read_run(info)) for info in infos]
    return Side(manifest, runs, stage, is_one_seed=seed is not None)


def _baseline(candidate: Side, against: str | int | PathLike[str]) -> Side:
    info = candidate.runs[0].info
    name = str(against) if isinstance(against, int) else fspath(against)
    other = RunFolder(Path(name).expanduser())
    if not isinstance(against, int) and other.manifest_file.exists():
        methods = {each.method for each in other.run_infos(other.require_manifest())}
        return _side(other, info.method if info.method in methods else None)
    try:
        stage_number(info, name)
    except InputError:
        raise InputError(
            f'--against: "{name}" is neither a run folder nor a stage. A stage is a number from 0 '
            f"to {len(info.stages)}, or the name of the task that it trained."
        ) from None
    return replace(candidate, stage=name)
