"""Check that an experiment keeps the classes that a fine-tuned classifier already had."""

from collections.abc import Collection, Iterator, Sequence

from curlora.config import Method
from curlora.data.examples import TaskData
from curlora.data.inputs import Inputs
from curlora.errors import InputError
from curlora.findings.wording import make_finding
from curlora.names import format_names
from curlora.store.finding_records import Finding


def old_class_findings(inputs: Inputs, methods: Sequence[Method]) -> Iterator[Finding]:
    """Yield findings about the classes that a fine-tuned classifier had before the experiment.

    One is for the classes that have no evaluation rows, so that forgetting them would go unseen.
    One is for each method that replaces the head while some of the classes have no training rows.
    Args:
        inputs: The experiment's tasks, and the classifier's classes.
        methods: The experiment's methods.
    """
    own = _tasks_on_continued_head(inputs)
    unseen = [c for c in inputs.known_classes if not any(c in d.eval.counts for d in own)]
    if unseen:
        evidence = f"No evaluation row is of the classifier's classes {format_names(unseen)}."
        yield make_finding("old-classes-unwatched", evidence)
    absent = untrained_old_classes(inputs)
    for method in methods:
        if absent and not method.spec.takes_steps:
            evidence = (
                f"{method.name}: replaces the classifier's head, and has no rows of "
                f"{format_names(absent)}, so it never answers those."
            )
            yield make_finding("old-classes-dropped", evidence, method.name)


def refuse_dropped_classes(
    inputs: Inputs, methods: Sequence[Method], already_dropped_by: Collection[str] = ()
) -> None:
    """Raise `InputError` for a method that would replace the head and lose some of its classes.

    Args:
        inputs: The experiment's tasks, and the classifier's classes.
        methods: The experiment's methods.
        already_dropped_by: The methods whose stored runs lack those classes. They may resume.
    """
    absent = untrained_old_classes(inputs)
    for method in methods:
        if absent and not method.spec.takes_steps and method.name not in already_dropped_by:
            raise InputError(
                f"{method.name}: would replace the classifier's head with one that never answers "
                f"{format_names(absent)}, since no training row is of those classes. Add rows of "
                "them; or list only `methods` that go on training the head, such as `lora` and "
                "`frozen`; or, to give those classes up, set `model.new_head: true`."
            )


def untrained_old_classes(inputs: Inputs) -> list[str]:
    """Return the classifier's original classes that no task on its head has training rows of."""
    own = _tasks_on_continued_head(inputs)
    return [c for c in inputs.known_classes if not any(c in d.train.counts for d in own)]


def _tasks_on_continued_head(inputs: Inputs) -> list[TaskData]:
    """Return the tasks that use the head that the fine-tuned classifier came with."""
    return [data for data in inputs.tasks.values() if data.task.head_name == inputs.continued_head]
