"""What a diff measures: prompts and texts for drift, checks, benchmarks and the user's tasks."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Literal

from curlora.config import TrainingConfig
from curlora.data.examples import Example, Split, TaskData
from curlora.data.texts import TextData
from curlora.diff.check import Check
from curlora.diff.checks.basic import PROMPT_TOKENS
from curlora.diff.checks.built_in import BuiltInCheck
from curlora.diff.search import Request
from curlora.stats.sequential import plan_looks
from curlora.store.diff_records import RULES, DiffInfo, DriftInfo, Style
from curlora.store.manifest import SCORING_VERSION, TaskInfo
from curlora.store.task_records import split_info, task_info

PROMPTS = "prompts"
"""The name under which drift on prompts is stored and shown."""
SEARCH = "search"
"""The name of the pool of requests that is searched for damage."""
TASK_SYSTEM = "the task's system prompt"
"""The name under which a system prompt that is too long to ask under is listed as left out."""
BASE_CANNOT = "the base cannot do it"
"""The reason for leaving out a check on which the base model has nothing to lose."""


@dataclass(frozen=True)
class ScoredTask:
    """A task with right answers, which is scored as an experiment would score it.

    Args:
        data: Its settings and its evaluation rows.
        settings: The limit on length, and the batch size.
        kind: "benchmark" for a public one, or "task" for what the model was tuned for.
    """

    data: TaskData
    settings: TrainingConfig
    kind: Literal["benchmark", "task"]

    @property
    def name(self) -> str:
        """The name of the task or benchmark."""
        return self.data.name


@dataclass
class Suite:
    """Everything that is measured on a base model and on each of its fine-tunes.

    Args:
        base: The base model's name.
        prompts: Each prompt for drift, after its topic. Drift is measured on the base's answers.
        texts: Fixed texts to measure drift on.
        scored: The checks, benchmarks and tasks, in the order that they are stored in.
        built_in: The names of the parts that hold none of the user's text. Only their results
            may go to the cache that all commands share.
        task_files: The files of `--task`, if a repair could train on them.
        reads_answers: Also have each fine-tune answer `prompts`, to see if its answers collapsed.
        own_prompts: Whether `prompts` are the user's.
        prompt_tokens: How many tokens of each answer to `prompts` are measured.
        system: The system prompt that the built-in requests have been given, if any.
        task_system: The system prompt that the rows of the user's tasks share, if any.
        task_style: The greetings and sign-offs around the answers of the user's tasks.
        search: The pool of requests in which to search for damage.
        in_rounds: Whether built-in checks may stop early. If not, all models get the same rows.
        inspects_weights: Whether to look at each model's weights, and at what it would sample.
        levels: The level of difficulty that was chosen for each check that has several.
        left_out: The reason for each part of the `core` suite that is not asked.
    """

    base: str
    prompts: list[tuple[str, Example]] = field(default_factory=list)
    texts: list[TextData] = field(default_factory=list)
    scored: list[Check | ScoredTask] = field(default_factory=list)
    built_in: set[str] = field(default_factory=set)
    task_files: list[str] = field(default_factory=list)
    reads_answers: bool = True
    own_prompts: bool = False
    prompt_tokens: int = PROMPT_TOKENS
    system: str | None = None
    task_system: str | None = None
    task_style: Style = field(default_factory=Style)
    search: list[Request] = field(default_factory=list)
    in_rounds: bool = True
    inspects_weights: bool = False
    levels: dict[str, str] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)

    def looks(self, check: BuiltInCheck) -> list[int]:
        """Return after how many rows a built-in check may stop."""
        rows = len(check.cases)
        return plan_looks(rows) if self.in_rounds and check.in_rounds else [rows]

    @property
    def tasks(self) -> list[ScoredTask]:
        """The benchmarks and the user's tasks."""
        return [part for part in self.scored if isinstance(part, ScoredTask)]

    def rows(self) -> dict[str, Split]:
        """Return the rows of each check, benchmark and task, by its name."""
        return {
            part.name: Split(part.examples()) if isinstance(part, Check) else part.data.eval
            for part in self.scored
        }

    def diff_info(self) -> DiffInfo:
        """Describe the suite for a run folder's manifest."""
        info = DiffInfo(
            base=self.base,
            task_files=self.task_files,
            rules=RULES,
            own_prompts=self.own_prompts,
            system=self.system,
            task_system=self.task_system,
            task_style=self.task_style,
            levels=self.levels,
            left_out=self.left_out,
        )
        if self.prompts:
            shown = [shown_prompt(row.texts, row.roles, self.system) for _, row in self.prompts]
            topics = [topic for topic, _ in self.prompts]
            info.sources.append(DriftInfo(name=PROMPTS, prompts=shown, topics=topics))
        info.sources += [DriftInfo(name=text.name) for text in self.texts]
        for part in self.scored:
            info.kinds[part.name] = "check" if isinstance(part, Check) else part.kind
            if isinstance(part, BuiltInCheck):
                info.looks[part.name] = self.looks(part)
        for task in self.tasks:
            rows = task.data.eval.examples
            if rows[0].choices:
                info.chance[task.name] = fmean(1 / len(row.choices) for row in rows)
        return info

    def task_infos(self) -> list[TaskInfo]:
        """Describe each check, benchmark and task for a run folder's manifest."""
        return [
            _check_info(part) if isinstance(part, Check) else task_info(part.data)
            for part in self.scored
        ]


def shown_prompt(texts: Sequence[str], roles: Sequence[str], system: str | None) -> str:
    """Return a request as reports show it: its last three turns, joined by slashes.

    Args:
        texts: The text of each turn.
        roles: The author of each turn. Empty for a request that is no chat.
        system: The system prompt that all requests have, which is left out.
    """
    turns = list(texts)
    if system and roles and roles[0] == "system":
        turns[0] = turns[0].removeprefix(system).strip()
    return " / ".join(filter(None, turns[-3:]))


def _check_info(check: Check) -> TaskInfo:
    return TaskInfo(
        name=check.name,
        format="check",
        classes=[],
        train=None,
        eval=split_info(Split(check.examples())),
        scoring_version=SCORING_VERSION,
        drops_turns=True,
    )
