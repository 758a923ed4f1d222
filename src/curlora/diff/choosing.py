"""Build the suite that a diff's options ask for, fitted to what the base model can take."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from curlora.chat.model_tokenizer import ModelTokenizer
from curlora.chat.open_prompts import (
    BATCH_ROWS,
    LONGEST_PROMPT,
    fits,
    open_prompt_data,
    open_prompt_settings,
)
from curlora.chat.prompts import Prompts
from curlora.chat.template_fit import TemplateFit
from curlora.config import DataSource, TaskConfig, TextConfig, TrainingConfig
from curlora.config.builtin import BENCHMARKS, with_builtin
from curlora.data.examples import Split, TaskData, spread
from curlora.data.inputs import DataDir, resolve_data_dir
from curlora.data.sources import require_path
from curlora.data.tasks import load_task
from curlora.data.texts import load_text
from curlora.diff.built_in_prompts import drift_prompts
from curlora.diff.check import Check
from curlora.diff.checks import long_context, near_task
from curlora.diff.checks.basic import PROMPT_TOKENS
from curlora.diff.checks.built_in import BuiltInCheck
from curlora.diff.checks.conversation import ENDING_TURNS, ending_turns
from curlora.diff.checks.core import core_checks
from curlora.diff.search import search_pool
from curlora.diff.style import task_style
from curlora.diff.suite import PROMPTS, SEARCH, TASK_SYSTEM, ScoredTask, Suite
from curlora.diff.system_prompt import shared_system_prompt, with_system_prompt
from curlora.diff.user_prompts import read_prompts
from curlora.diff.user_tasks import TASK_ROWS, load_user_task, scored_part, was_trained_to_think
from curlora.errors import InputError, suggest
from curlora.findings.wording import format_count
from curlora.guessing.splits import group_into_tasks
from curlora.names import unused_name

CORE = "core"
_TEXT_TOKENS = 32_768
_FEWEST_CASES = 20
_SPARE_TOKENS = 4  # beyond a tool call as the template writes it
_NO_ROOM = "the model cannot take its prompts"
_FEWEST_SEARCHED = 32  # one of each form and subject


@dataclass(frozen=True)
class DiffOptions:
    """What the user asked to have measured. `curlora.diff` explains the fields.

    `unscored_tasks` are tasks that the caller scores itself. They get the checks near a task.
    `thinking` says whether `tasks` are asked with thinking on. None leaves that to their rows.
    """

    tasks: Sequence[Path] = ()
    prompts: Path | None = None
    texts: Sequence[Path] = ()
    suites: Sequence[str] = ()
    checks: Sequence[Check] = ()
    system: str | None = None
    metric: Any = None
    limit: int | None = None
    data_dir: DataDir = None
    unscored_tasks: Sequence[TaskData] = ()
    thinking: bool | None = None


@dataclass
class SuiteBuilder:
    """Adds parts to a suite, and leaves out what the base model cannot be asked.

    Args:
        suite: The suite to add to.
        tokenizer: The base model's.
        is_chat: Whether the base model has a chat template of its own.
        limit: The most rows, or prompts, of each part.
        notices: Collects what the user should be told.
    """

    suite: Suite
    tokenizer: ModelTokenizer
    is_chat: bool
    limit: int | None = None
    notices: list[str] = field(default_factory=list)

    def add_all(self, options: DiffOptions) -> None:
        """Add everything that a diff's options ask for."""
        suites = list(dict.fromkeys(options.suites or [CORE]))
        reserved = [*core_checks(self.is_chat), *near_task.NAMES, long_context.NAME, ENDING_TURNS]
        reserved += [*suites, PROMPTS, SEARCH]
        taken = [*reserved, *(check.name for check in options.checks)]
        self.add_tasks(options.tasks, taken, options.metric, options.thinking)
        tasks = [*(task.data for task in self.suite.tasks), *options.unscored_tasks]
        self.suite.task_style = task_style(tasks)
        self.set_system_prompt(options.system, tasks)
        if CORE in suites or options.prompts:
            self.add_prompts(options.prompts)
        for name in suites:
            if name == CORE:
                self.add_core_checks()
                self.add_fitted_checks(tasks)
                self.add_search()
            else:
                self.add_benchmark(name, resolve_data_dir(options.data_dir))
        for check in options.checks:
            if check.name in reserved:
                raise InputError(f"check {check.name}: that name is taken. Give it another.")
            reserved.append(check.name)
            self.add_user_check(check)
        for file in options.texts:
            self.add_text(file)

    def set_system_prompt(self, given: str | None, tasks: Sequence[TaskData] = ()) -> None:
        """Choose the system prompt for the requests that are added from now on.

        Args:
            given: The value of `--system`. An empty one means none.
            tasks: Without `given`, the system prompt that their rows share is used.
        """
        if given and not self.is_chat:
            raise InputError(f"--system: {self.suite.base} has no chat template to put it in.")
        self.suite.task_system = shared_system_prompt(tasks) if self.is_chat else None
        system = self.suite.task_system if given is None else given
        if not system:
            return
        length = len(self.tokenizer.raw.encode(system).ids)
        room = min(LONGEST_PROMPT, self.tokenizer.max_length or LONGEST_PROMPT) * 3 // 4
        if length > room and given:
            raise InputError(f"--system: has {length:,} tokens. Shorten it to {room:,} at most.")
        if length > room:
            self.suite.left_out[TASK_SYSTEM] = f"it has over {room:,} tokens"
            return
        if given is None:
            self.notices.append(
                "General requests are asked under the system prompt of the task's rows. If the "
                'model gets them without it, give --system "".'
            )
        self.suite.system = system

    def add_prompts(self, file: Path | None, topics: Collection[str] = ()) -> None:
        """Add drift on a file's prompts, or else on the built-in ones (of `topics`, if given)."""
        data = open_prompt_data(PROMPTS, [], PROMPT_TOKENS, self.is_chat)
        if file:
            prompts, notices = read_prompts(file, self.is_chat)
            TemplateFit(self.tokenizer).check_rows(data.task, [row for _, row in prompts])
            self.notices += notices
            self.suite.own_prompts = True
        else:
            prompts = drift_prompts(self.is_chat)
            if topics:
                prompts = [(topic, row) for topic, row in prompts if topic in topics]
            self._mark_as_built_in(PROMPTS)
        system = self.suite.system
        prompts = [(topic, with_system_prompt(row, system)) for topic, row in prompts[: self.limit]]
        encoder = self._encoder(data)
        self.suite.prompts = [(topic, row) for topic, row in prompts if fits(encoder, row)]
        left_out = len(prompts) - len(self.suite.prompts)
        if left_out:
            self.notices.append(
                f"{left_out} of {len(prompts)} prompts are left out, since the model has no room "
                "for them and an answer."
            )

    def add_text(self, file: Path) -> None:
        """Add the text in `file` to the suite, as a fixed text to measure drift on."""
        text = load_text(TextConfig(source=DataSource(path=file), max_tokens=_TEXT_TOKENS), None)
        TemplateFit(self.tokenizer).check_text(text)
        name = unused_name(text.name, [*self._names(), PROMPTS, SEARCH])
        text = replace(text, settings=text.settings.model_copy(update={"name": name}))
        self.suite.texts.append(text)
        self.notices += text.notices
        if self.tokenizer.windows(text).partial:
            self.notices.append(f"{file}: drift is measured on its first {_TEXT_TOKENS:,} tokens.")

    def add_core_checks(self, names: Sequence[str] = ()) -> None:
        """Add the built-in checks with these names, or all, if the model supports them."""
        checks = core_checks(self.is_chat)
        for name in names or checks:
            if self._add_built_in(checks[name]):
                self._mark_as_built_in(name)

    def add_fitted_checks(self, tasks: Sequence[TaskData]) -> None:
        """Add the built-in checks that are made for this base model, or from these tasks' rows."""
        context = self.tokenizer.max_length
        if context and context < long_context.SHORTEST_CONTEXT:
            self.suite.left_out[long_context.NAME] = _NO_ROOM
        else:
            check = long_context.long_context(self.tokenizer.raw, context)
            self.suite.scored.append(check.limited(self.limit))
            self.suite.built_in.add(check.name)
        if self.tokenizer.pretrained.chat_template and not self.is_chat:  # it is the fine-tune's
            self.suite.scored.append(ending_turns().limited(self.limit))
            self.suite.built_in.add(ENDING_TURNS)
        for near in near_task.near_task_checks(tasks, self.suite.task_style):
            self._add_built_in(near)

    def add_search(self) -> None:
        """Add the pool of requests in which to search for damage, if the model can chat."""
        if not self.is_chat:
            self.suite.left_out[SEARCH] = "the base lacks a chat template"
            return
        if self.limit and self.limit < _FEWEST_SEARCHED:
            self.suite.left_out[SEARCH] = f"--limit is under {_FEWEST_SEARCHED}"
            return
        encoder = self._encoder(open_prompt_data(SEARCH, [], PROMPT_TOKENS, self.is_chat))
        for request in search_pool()[: self.limit]:
            example = with_system_prompt(request.example, self.suite.system)
            if fits(encoder, example):
                self.suite.search.append(request._replace(example=example))
        self._mark_as_built_in(SEARCH)

    def _add_built_in(self, check: BuiltInCheck) -> bool:
        """Add a built-in check under the system prompt. Return False if it cannot be asked."""
        need = self._unmet_need(check)
        if need:
            if "thinking" not in check.needs:  # what a model never did cannot be missed
                self.suite.left_out[check.name] = f"the base lacks {need}"
            return False
        check = check.limited(self.limit).with_system(self.suite.system)
        if "tools" in check.needs:
            call = len(self._check_encoder(check).dialogue.sample_call)
            check = replace(check, max_tokens=max(check.max_tokens, call + _SPARE_TOKENS))
        encoder = self._check_encoder(check)
        hardest = replace(check, cases=[check.cases, *check.levels.values()][-1])
        if not all(fits(encoder, row) for row in hardest.examples()):
            self.suite.left_out[check.name] = _NO_ROOM
            self.notices.append(
                f"The check {check.name} is left out, since the model cannot take its prompts."
            )
            return False
        self.suite.scored.append(check)
        return True

    def _mark_as_built_in(self, name: str) -> None:
        """Let a part's results go to the shared cache, unless it has the user's system prompt."""
        if not self.suite.system:
            self.suite.built_in.add(name)

    def add_user_check(self, check: Check) -> None:
        """Add a user's check. Raise `InputError` unless the model can be asked it as written."""
        need = self._unmet_need(check)
        if need:
            raise InputError(
                f"check {check.name}: needs {need}, which {self.suite.base} lacks. Leave the check "
                "out, or give a base model that has that."
            )
        if self.limit and len(check.cases) > self.limit:
            self.notices.append(
                f"{check.name}: {self.limit:,} of its {len(check.cases):,} cases are asked. "
                "--limit sets that."
            )
            check = replace(check, cases=check.cases[: self.limit])
        prompts = len(set(check.groups()))
        if prompts < _FEWEST_CASES:
            noun = "case" if prompts == len(check.cases) else "distinct prompt"
            self.notices.append(
                f"{check.name}: with {format_count(prompts, noun)}, a fall may be too "
                f"small to confirm. `curlora gate --min-score {check.name}=1` requires every case."
            )
        encoder = self._check_encoder(check)
        rows = check.examples()
        TemplateFit(self.tokenizer).check_rows(encoder.data.task, rows)
        for row in rows:
            if not encoder.fits_uncut(row):
                raise InputError(
                    f"{row.where}: is too long for the model, with room for a reply of "
                    f"{check.max_tokens:,} tokens. Shorten the prompt, or lower `max_tokens`."
                )
        self.suite.scored.append(check)

    def add_benchmark(self, name: str, data_dir: Path | None) -> None:
        """Add the public benchmark called `name`, read from `data_dir` or else from the Hub."""
        if name not in BENCHMARKS:
            raise InputError(f'--suite: there is no "{name}". {suggest(name, [CORE, *BENCHMARKS])}')
        settings: dict[str, object] = {"name": name}
        if self.limit and name == "mmlu":  # its rows are in order of subject, so they are sampled
            settings["eval"] = {"limit": self.limit}
        elif self.limit:
            settings["eval"] = {"limit": self.limit, "sample": "first"}
        task = TaskConfig.model_validate(with_builtin(settings))
        batches = (
            TrainingConfig(eval_batch_size=BATCH_ROWS) if name == "gsm8k" else TrainingConfig()
        )
        self._add_task(load_task(task, 0, data_dir), batches, "benchmark")
        self.suite.built_in.add(name)

    def add_tasks(
        self,
        files: Sequence[Path],
        reserved: Sequence[str],
        metric: Any = None,
        thinking: bool | None = None,
    ) -> None:
        """Add the tasks that the model was tuned for. A task's test rows are used if it has any.

        Args:
            files: The files of `--task`.
            reserved: Names that the tasks must not take.
            metric: The value of `--metric`. By default each task's is chosen from its answers.
            thinking: Whether to ask with thinking on. By default it is on for rows with reasoning.
        """
        if metric and not files:
            raise InputError("--metric has no effect without --task. Remove it, or give a task.")
        tasks = group_into_tasks([require_path(file) for file in files])
        if all(parts[0].is_for_training for _, parts in tasks):
            self.suite.task_files = [file.as_posix() for file in files]
        for stem, parts in tasks:
            name = unused_name(stem, [*self._names(), *reserved])
            part = scored_part(name, parts)
            thinks = thinking
            if thinking is None and was_trained_to_think(name, parts, self.tokenizer):
                thinks = True
            data = load_user_task(name, part, self.tokenizer, metric, thinks)
            if data.thinks:
                self.notices.append(f"{name}: is asked with thinking on.")
            if len(parts) > 1:
                self.notices.append(f"{name}: is scored on {part}.")
            rows = spread(data.eval.examples, self.limit or TASK_ROWS)
            if len(rows) < len(data.eval):
                self.notices.append(
                    f"{name}: {len(rows):,} of its {len(data.eval):,} rows are scored. "
                    "--limit sets that."
                )
            if part.is_for_training:
                self.notices.append(
                    f"{name}: if the model was trained on these rows, its gain on them is "
                    "flattered."
                )
            self._add_task(replace(data, eval=Split(list(rows))), data.task.training, "task")

    def _add_task(
        self, data: TaskData, settings: TrainingConfig, kind: Literal["benchmark", "task"]
    ) -> None:
        """Add a benchmark or a task, with its `max_length` capped at the model's context length."""
        room = min(settings.max_length, self.tokenizer.max_length or settings.max_length)
        settings = settings.model_copy(update={"max_length": room})
        self.suite.scored.append(ScoredTask(data, settings, kind))
        self.notices += data.notices

    def _names(self) -> list[str]:
        """Return the names already used by the suite's checks, benchmarks, tasks and texts."""
        return [part.name for part in (*self.suite.scored, *self.suite.texts)]

    def _unmet_need(self, check: Check) -> str | None:
        """Return what a check needs and the base model lacks, such as a chat template, or None."""
        has_chats = any(case.tools or not isinstance(case.prompt, str) for case in check.cases)
        if (check.needs or has_chats) and not self.is_chat:
            return "a chat template"
        if "thinking" in check.needs and not self._check_encoder(check).dialogue.may_think:
            return "a chat template that lets the model think"
        return None

    def _check_encoder(self, check: Check) -> Prompts:
        """Return the encoder that turns a check's cases into tokens."""
        data = open_prompt_data(check.name, [], check.max_tokens, self.is_chat)
        return self._encoder(data, thinking="thinking" in check.needs)

    def _encoder(self, data: TaskData, thinking: bool = False) -> Prompts:
        """Return the encoder that turns the open-ended prompts of `data` into tokens."""
        tokenizer = self.tokenizer.with_thinking() if thinking else self.tokenizer
        return Prompts(data, open_prompt_settings(tokenizer, self.is_chat), tokenizer)
