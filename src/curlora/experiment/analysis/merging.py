"""Join several run folders into one set of records, so that one report compares them."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from curlora.errors import InputError
from curlora.store.identity import ModelIdentity, RunIdentity
from curlora.store.manifest import Manifest, Records, TextInfo
from curlora.store.run_records import RunRecord


def merge(folders: dict[str, Records]) -> Records:
    """Return the records of several run folders as if they were one folder.

    Raise `InputError` unless the folders were scored on the same examples.
    Runs of one method are pooled as seeds if their `RunIdentity` is the same. Otherwise the
    method is shown apart for each folder, as `folder/method`.

    Args:
        folders: Each folder's records, by a short name for it.
    """
    (first_name, first), *others = folders.items()
    if not others:
        return first
    for name, records in others:
        _require_comparable(first_name, first.manifest, name, records.manifest)
    manifests = [records.manifest for records in folders.values()]
    one_model = len({_describe_model(manifest) for manifest in manifests}) == 1
    texts = [
        text for text in first.manifest.texts if all(_find_text(m, text.name) for m in manifests)
    ]
    left_out = {text.name for m in manifests for text in m.texts} - {text.name for text in texts}
    notes = [manifest.note for manifest in manifests]
    if left_out:
        notes.append(f"Not every folder has the perplexity of {', '.join(sorted(left_out))}.")

    clashing = _clashing_methods(folders)
    orders: dict[tuple[str, ...], int] = {}
    runs = []
    everything = [(records, run) for records in folders.values() for run in records.runs]
    are_shards = len({run.info.position for _, run in everything}) == len(everything)
    if are_shards:  # Keep the order numbers of the experiment that the shards came from.
        everything.sort(key=lambda pair: pair[1].info.order)
    for records, run in everything:
        orders.setdefault(_task_order(records, run), len(orders))
    for name, records in folders.items():
        prefixed = {run.info.family for run in records.runs if run.info.method in clashing}
        for run in records.runs:
            changes: dict[str, Any] = {
                "id": run.info.id if are_shards and not clashing else f"{name}/{run.info.id}",
                "order": orders[_task_order(records, run)],
            }
            if not one_model:
                changes["settings"] = run.info.settings | {
                    "model": _describe_model(records.manifest)
                }
            if not one_model or run.info.method in clashing:
                changes["method"] = f"{name}/{run.info.method}"
            if run.info.family and (not one_model or run.info.family in prefixed):
                changes["family"] = f"{name}/{run.info.family}"
            runs.append(replace(run, info=run.info.model_copy(update=changes)))
    if are_shards:
        runs.sort(key=lambda run: run.info.position)

    findings = {f.message: f for manifest in manifests for f in manifest.findings}
    manifest = first.manifest.model_copy(
        update={
            "name": ", ".join(folders),
            "note": " ".join(dict.fromkeys(filter(None, notes))) or None,
            "model": first.manifest.model if one_model else None,
            "published": _common_value([m.published for m in manifests]) if one_model else None,
            "select": _common_value([m.select for m in manifests if m.select]),
            "texts": texts,
            "runs": [run.info.id for run in runs],
            "findings": list(findings.values()),
            "environment": _merge_environments(manifests),
        }
    )
    keeps_text = all(records.inputs for records in folders.values())
    failures = [f"{name}: {each.failure}" for name, each in folders.items() if each.failure]
    return Records(manifest, runs, first.inputs if keeps_text else {}, "; ".join(failures) or None)


def _require_comparable(name: str, manifest: Manifest, other_name: str, other: Manifest) -> None:
    """Raise `InputError` unless two folders have the same tasks, evaluation rows and metrics.

    They must also train the same tasks, and any perplexity text that both have must be the same.
    """

    def refuse(problem: str) -> InputError:
        return InputError(
            f"{name} and {other_name} cannot be compared: {problem}. Report on each alone, or "
            "run both on the same evaluation data."
        )

    tasks, other_tasks = ({task.name: task for task in m.tasks} for m in (manifest, other))
    unshared = sorted(tasks.keys() ^ other_tasks.keys())
    if unshared:
        raise refuse(f"only one of them has the task {unshared[0]}")
    for task in tasks.values():
        other_task = other_tasks[task.name]
        if task.eval.digest != other_task.eval.digest:
            raise refuse(
                f"{task.name} was scored on different examples ({task.eval.rows:,} rows with "
                f"digest {task.eval.digest[:8]}, against {other_task.eval.rows:,} with "
                f"{other_task.eval.digest[:8]})"
            )
        if task.metric != other_task.metric:
            raise refuse(f"{task.name} was scored by {task.metric} and by {other_task.metric}")
        if (task.train is None) != (other_task.train is None):
            raise refuse(f"only one of them trains {task.name}")
    # Another model's tokenizer cuts the same text into other windows.
    compared = None if _describe_model(manifest) == _describe_model(other) else {"digest"}
    for text in manifest.texts:
        other_text = _find_text(other, text.name)
        if other_text and other_text.model_dump(include=compared) != text.model_dump(
            include=compared
        ):
            raise refuse(f"the perplexity of {text.name} was measured on different tokens")


def _clashing_methods(folders: dict[str, Records]) -> set[str]:
    """Return the names of the methods whose runs cannot be pooled across the folders.

    A name clashes if its runs differ in `RunIdentity` or in adapter size, or if two of its runs
    have the same seed and task order.
    """
    identities: dict[str, RunIdentity] = {}
    sizes: dict[str, int] = {}
    seen, clashing = set(), set()
    for records in folders.values():
        for run in records.runs:
            method = run.info.method
            identity = RunIdentity.of(records.manifest, run.info)
            slot = (method, run.info.seed, _task_order(records, run))
            if slot in seen or identities.setdefault(method, identity).differences(identity):
                clashing.add(method)
            seen.add(slot)
            # The first release adapted other layers of some models, under the same settings.
            first = run.stages[0].info if run.stages else None
            size = first.adapter_parameters if first else 0
            if size and sizes.setdefault(method, size) != size:
                clashing.add(method)
    return clashing


def _describe_model(manifest: Manifest) -> str | None:
    """Return the name, revision and precision of a folder's model, or None if it records none."""
    model = manifest.model
    if model:
        return f"{model.name} at {model.revision}, {ModelIdentity.of(model).precision}"
    return None


def _task_order(records: Records, run: RunRecord) -> tuple[str, ...]:
    """Return the tasks of a run's task order, taken from the longest run with that order.

    The run itself may list fewer, if it stopped before a task was appended to the experiment.
    """
    same_order = (r.info.tasks for r in records.runs if r.info.order == run.info.order)
    longest = max(same_order, key=len)
    return tuple(longest)


def _find_text(manifest: Manifest, name: str) -> TextInfo | None:
    """Return the manifest's perplexity text called `name`, or None if it has none."""
    return next((text for text in manifest.texts if text.name == name), None)


def _common_value(values: list[str | None]) -> str | None:
    """Return the value that all items share, or None if they differ or there are none."""
    return values[0] if len(set(values)) == 1 else None


def _merge_environments(manifests: list[Manifest]) -> dict[str, str]:
    """Return the manifests' environments as one, joining a key's different values with "; "."""
    values: dict[str, dict[str, None]] = defaultdict(dict)
    for manifest in manifests:
        for key, value in manifest.environment.items():
            values[key][value] = None
    return {key: "; ".join(found) for key, found in values.items()}
