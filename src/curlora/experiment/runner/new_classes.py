"""Before a task is learned, ask the classifier whether its new classes are old ones renamed."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress

from curlora.data.examples import Example, Split, TaskData, spread
from curlora.data.inputs import Inputs
from curlora.errors import InputError
from curlora.experiment.analysis.label_changes import CLASS_REPLACED
from curlora.experiment.runner.stored import Stored
from curlora.findings.wording import amend_command, join_words, make_finding
from curlora.runtime import runtime
from curlora.store.finding_records import Finding
from curlora.store.folder import RunFolder
from curlora.store.selecting import stage_number

_ROWS_OF_A_CLASS = 50


def replaced_classes(inputs: Inputs, folder: RunFolder, device: str) -> Iterator[Finding]:
    """Yield a finding for each class that the last task lacks, while it brings one that is like it.

    A new class is like an old one if the stored classifier gives that to most of its rows.

    Args:
        inputs: The experiment's tasks.
        folder: The run folder, with the classifier as it was before the last task.
        device: The value of `--device`.
    """
    trained = [d for d in inputs.tasks.values() if d.task.spec.has_head and not d.task.watch]
    if not (trained and folder.has_manifest) or runtime().world_size > 1:
        return
    *earlier, last = trained
    head = last.task.head_name
    on_head = [data for data in earlier if data.task.head_name == head]
    if not on_head:
        return
    previous, present = on_head[-1], last.train.counts | last.eval.counts
    vanished = previous.train.counts.keys() - present.keys() - last.retired
    new = last.train.counts.keys() - {name for data in on_head for name in data.train.counts}
    new -= {name for each in inputs.amendments for name in each.renamed}  # has its own finding
    # A file that has only new classes lacks the old ones as a matter of course.
    if not (vanished and new and previous.train.counts.keys() & present.keys()):
        return
    heirs: dict[str, dict[str, str]] = defaultdict(dict)
    for name, answers in _answers(folder, previous, last, sorted(new), device).items():
        [(commonest, count)] = answers.most_common(1)
        if commonest in vanished and 2 * count > answers.total():
            heirs[commonest][name] = f"{count} of {answers.total()}"
    for old, shares in heirs.items():
        names = join_words([f'"{name}"' for name in shares])
        evidence = (
            f'{last.name}: lacks "{old}" and brings {names}, whose rows the classifier took for '
            f'"{old}" ({join_words([*shares.values()])}). '
        )
        if len(shares) == 1:
            command = amend_command(folder.path, head, "--rename", f"{old}={next(iter(shares))}")
            evidence += f"If it was renamed, make them one class: {command}"
        else:
            command = amend_command(folder.path, head, "--retire", old)
            evidence += f"If it was split, stop predicting it: {command}"
        yield make_finding(CLASS_REPLACED, evidence, task=last.name)


def _answers(
    folder: RunFolder, previous: TaskData, last: TaskData, classes: list[str], device: str
) -> dict[str, Counter[str]]:
    """Return what the classifier after `previous` answers to rows of each of `classes` of `last`.

    The result is empty if the folder has no such classifier, or the rows are gone.
    """
    rows: list[Example] = []
    for name in classes:
        rows += spread([row for row in last.train.examples if row.label == name], _ROWS_OF_A_CLASS)
    runs = filter(None, map(folder.run_info, folder.require_manifest().runs))
    answers: dict[str, Counter[str]] = defaultdict(Counter)
    for run in sorted(runs, key=lambda run: not run.is_ridge) if rows else ():
        with suppress(InputError), Stored(folder, run, device=device) as stored:
            stage = stage_number(run, previous.name)
            task = stored.task(stored.task_info(stage, previous.name))
            with stored.load(stage, previous.name) as learner:
                found = task.predict(learner, Split(rows))
            for label, answer in zip(found.gold, found.predictions, strict=True):
                answers[label][answer] += 1
            break
    return answers
