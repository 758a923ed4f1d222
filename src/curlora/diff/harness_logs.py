"""Pair two folders of lm-evaluation-harness's `--log_samples` output, row by row."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from curlora.data.readers import read_table
from curlora.diff.measurement import Measurement
from curlora.errors import InputError
from curlora.findings.wording import make_finding
from curlora.hashing import digest
from curlora.names import format_names
from curlora.store.diff_records import RULES, DiffInfo
from curlora.store.manifest import SplitInfo, TaskInfo
from curlora.store.measurements import Predictions

_FILE = re.compile(r"samples_(.+)_(\d{4}-\d\d-\d\dT[\d.-]+)\.jsonl")
_OLDER_METRICS = ("acc", "acc_norm", "exact_match")  # before 0.4.7, a line does not list its own


class _Sample(NamedTuple):
    """One row of a harness log, under one filter and metric.

    Args:
        score: The row's score.
        document: A hash of the row's document.
        prompt: A hash of the prompt.
        answer: The generated answer, or "" if options were scored.
        target: The right answer.
        options: The number of responses. For multiple choice, the number of options.
    """

    score: float
    document: str
    prompt: str
    answer: str
    target: str
    options: int


_Log = dict[str, dict[str, _Sample]]
"""One model's samples, by task name and then by row id."""


def log_files(folder: Path) -> list[Path]:
    """Return the sample logs in a folder, or in the model's folder inside it, oldest first."""
    found = (*folder.glob("samples_*.jsonl"), *folder.glob("*/samples_*.jsonl"))
    return sorted(
        (file for file in found if _FILE.fullmatch(file.name)), key=lambda file: file.name
    )


def read_logs(
    base: Path, tuned: Sequence[Path], notices: list[str]
) -> tuple[Measurement, dict[str, Measurement]]:
    """Read harness logs. Return the base model's results, and each fine-tune's by its name.

    Only the tasks and rows that every folder has are kept.

    Args:
        base: A folder that `--output_path` named.
        tuned: The same for each fine-tune.
        notices: Receives what was left out.
    """
    folders = [base, *tuned]
    logs = [_read_folder(folder, notices) for folder in folders]
    shared = {}
    for name, rows in logs[0].items():
        ids = [row_id for row_id in rows if all(row_id in log.get(name, ()) for log in logs)]
        if ids:
            shared[name] = ids
            most = max(len(log[name]) for log in logs)
            if most > len(ids):
                notices.append(
                    f"{name}: {len(ids):,} of {most:,} rows are in every folder, and are compared."
                )
    unshared = sorted({name for log in logs for name in log} - shared.keys())
    if unshared:
        notices.append(f"Left out, since not every folder has them: {format_names(unshared)}.")
    if not shared:
        raise InputError(
            f"{base} and {tuned[0]} have no task in common. Run the same tasks on both."
        )
    info = DiffInfo(base=base.resolve().name, kinds=dict.fromkeys(shared, "benchmark"), rules=RULES)
    tasks, findings = [], []
    for name, ids in shared.items():
        samples = [[log[name][i] for i in ids] for log in logs]
        for folder, model_samples in zip(tuned, samples[1:], strict=True):
            pairs = list(zip(samples[0], model_samples, strict=True))
            if any(a.document != b.document for a, b in pairs):
                raise InputError(
                    f"{folder}: its {name} has other rows than {base}'s, so they cannot be paired. "
                    "Run the same version of the task on both."
                )
            count = sum(a.prompt != b.prompt for a, b in pairs)
            if count:
                evidence = (
                    f"{folder.name}: {count:,} of {name}'s {len(ids):,} prompts differ from the "
                    "base's."
                )
                finding = make_finding("prompts-differ", evidence, folder.resolve().name)
                findings.append(finding.with_status("inconclusive"))
        is_share = all(
            0 <= sample.score <= 1 for model_samples in samples for sample in model_samples
        )
        split = SplitInfo(
            rows=len(ids), classes={}, digest=digest([s.document for s in samples[0]])
        )
        tasks.append(
            TaskInfo(
                name=name,
                format="imported",
                metric="accuracy" if is_share else "score",
                classes=[],
                train=None,
                eval=split,
            )
        )
        if all(sample.options > 1 for sample in samples[0]):
            info.chance[name] = fmean(1 / sample.options for sample in samples[0])
    measurements = []
    for log in logs:
        predictions = {name: _predictions(log[name], ids) for name, ids in shared.items()}
        measurements.append(Measurement(info, tasks, predictions))
    base_results, *tuned_results = measurements
    base_results.findings = findings
    names = [folder.resolve().name for folder in tuned]
    if len(set(names)) < len(names):
        names = [folder.as_posix() for folder in tuned]
    return base_results, dict(zip(names, tuned_results, strict=True))


def _read_folder(folder: Path, notices: list[str]) -> _Log:
    """Return one model's samples, from the newest log of each task. Append to `notices`."""
    files = log_files(folder)
    if not files:
        raise InputError(f"{folder}: has no samples_*.jsonl. Run the harness with --log_samples.")
    models = {file.parent.name for file in files}
    if len(models) > 1:
        raise InputError(
            f"{folder}: has logs of {format_names(sorted(models))}. Give one's folder."
        )
    newest = {_FILE.sub(r"\1", file.name): file for file in files}
    older = [file.name for file in files if file not in newest.values()]
    if older:
        notices.append(f"{folder}: newer logs are used in place of {format_names(older)}.")
    log: _Log = defaultdict(dict)
    for task, file in newest.items():
        # MMLU's subjects make one score, in which each row counts the same.
        is_mmlu = re.fullmatch(r"mmlu_(?!pro)\w+", task)
        name = "mmlu" if is_mmlu else task
        id_prefix = f"{task}/" if is_mmlu else ""
        for detail, number, sample in _read_samples(file, notices):
            log[f"{name} ({detail})" if detail else name][f"{id_prefix}{number}"] = sample
    return dict(log)


def _read_samples(file: Path, notices: list[str]) -> Iterator[tuple[str, object, _Sample]]:
    """Yield (detail, document id, sample) for each line of a log and each comparable metric.

    `detail` names the filter and the metric, to tell a task's scores apart. It omits the first
    filter, and the first metric if that is a usual one such as `acc`. Metrics that cannot be
    compared row by row are reported in `notices`.
    """
    table = read_table(file)
    lines = [
        dict(zip(table.columns, cells, strict=True))
        for cells in zip(*map(table.values, table.columns), strict=True)
    ]
    if not lines or not {"doc_id", "doc"} <= lines[0].keys():
        raise InputError(f"{file}: is not a log of samples, with `doc_id` and `doc` in each line.")
    named = [name for name in lines[0].get("metrics") or _OLDER_METRICS if name in table.columns]
    # Some metrics hold pairs, which only add up over all rows.
    scores = [name for name in named if all(isinstance(line[name], int | float) for line in lines)]
    metrics = [name for name in scores if name not in _lower_is_better(file)]
    left_out = [name for name in named if name not in metrics]
    if left_out:
        notices.append(
            f"{file.name}: {format_names(left_out)} is left out. Only a score for each row, of "
            "which more is better, is compared."
        )
    for line in lines:
        other_filter = line.get("filter") != lines[0].get("filter")
        for metric in metrics:
            details = []
            if other_filter:
                details.append(line.get("filter"))
            if metric != metrics[0] or metric not in _OLDER_METRICS:
                details.append(metric)
            yield ", ".join(map(str, details)), line["doc_id"], _parse_sample(line, metric)


def _lower_is_better(log: Path) -> set[str]:
    """Return the names of the metrics for which lower is better, for the task of a sample log.

    These are perplexity, the error rates, and any that the harness's results file flags so.
    """
    task, date = _FILE.sub(r"\1", log.name), _FILE.sub(r"\2", log.name)
    try:
        results = json.loads(log.with_name(f"results_{date}.json").read_bytes())
        directions = results["higher_is_better"][task]
    except (OSError, ValueError, KeyError):
        directions = {}
    flagged = {metric for metric, higher in directions.items() if higher is False}
    return {"perplexity", "wer", "cer", "ter"} | flagged


def _parse_sample(line: dict[str, Any], metric: str) -> _Sample:
    replies = line.get("filtered_resps") or [""]
    document = line.get("doc_hash") or digest(line["doc"])
    answer = replies[0] if isinstance(replies[0], str) else ""
    prompt, target = str(line.get("prompt_hash")), str(line.get("target"))
    return _Sample(float(line[metric]), document, prompt, answer, target, len(replies))


def _predictions(samples: dict[str, _Sample], ids: list[str]) -> Predictions:
    """Return the samples with these row ids as `Predictions`, in the order of `ids`."""
    rows = [samples[i] for i in ids]
    return Predictions(
        ids, [r.answer for r in rows], [r.target for r in rows], np.array([r.score for r in rows])
    )
