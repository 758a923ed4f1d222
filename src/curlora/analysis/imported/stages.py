"""Which task each of a run's stages trained."""

from dataclasses import dataclass

from curlora.analysis.imported.rows import StageRows
from curlora.errors import InputError, suggest

UNTRAINED = "initial"


@dataclass(frozen=True)
class Timeline:
    initial: StageRows
    stages: list[tuple[list[str], StageRows]]
    """The tasks that each stage trained, and its rows."""
    counted_from_zero: bool = False

    @property
    def tasks(self) -> list[str]:
        return list(dict.fromkeys(task for trained, _ in self.stages for task in trained))


def timeline(stages: dict[str, StageRows], tasks: list[str], where: str) -> Timeline:
    """Stages are numbers, or the names of the tasks that they trained."""
    stages = dict(stages)
    initial = stages.pop(UNTRAINED, None)
    if not all(name.isdecimal() for name in stages) or set(stages) <= set(tasks):
        initial = initial or (stages.pop("0", None) if "0" not in tasks else None)
        named = [
            (_named(rows.trained or {name}, tasks, where), rows) for name, rows in stages.items()
        ]
        return Timeline(initial or StageRows(), named)

    numbered = {int(name): stages[name] for name in sorted(stages, key=int)}
    from_zero = 0 in numbered and (initial is not None or _follows_training(numbered[0]))
    if not from_zero:
        initial = initial or numbered.pop(0, None)
    initial = initial or StageRows()
    seen, found = set(initial.answers), []
    for number, rows in numbered.items():
        new = [task for task in rows.answers if task not in seen]
        seen.update(new)
        if rows.trained:
            new = _named(rows.trained, tasks, where)
        elif len(new) != 1 and not (new and len(numbered) == 1):
            raise InputError(
                f"{where}: {len(new)} tasks are scored for the first time at stage {number}, so it "
                'is not clear what that stage trained. Name the task in a column "trained".'
            )
        found.append((new, rows))
    return Timeline(initial, found, from_zero)


def _follows_training(stage: StageRows) -> bool:
    """Whether a stage 0 looks like the first task's, not like the untrained model's."""
    return bool(stage.trained) or (len(stage.answers) == 1 and not stage.log_probs)


def _named(names: set[str], tasks: list[str], where: str) -> list[str]:
    trained = [
        part.strip()
        for name in sorted(names)
        for part in ([name] if name in tasks else name.split("+"))
    ]
    for name in trained:
        if name not in tasks:
            raise InputError(
                f'{where}: a stage is said to train "{name}", which is not a task in the table. '
                f'{suggest(name, tasks)} A stage is a number, a task, or "{UNTRAINED}".'
            )
    return trained
