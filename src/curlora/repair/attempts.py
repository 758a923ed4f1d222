"""Repair a fine-tune in rounds, choose one of them, and check that one."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, count
from pathlib import Path

from curlora.checkpoints.finding import Checkpoint, distinct_titles, find_checkpoints
from curlora.config.schema import MIXED
from curlora.data.model_files import ModelFiles
from curlora.diff.results import DiffFinding, ModelDiff, Reason
from curlora.diff.summary import format_nats
from curlora.diff.system_prompt import shared_system_prompt
from curlora.diff.training_prompts import training_prompts
from curlora.errors import InputError
from curlora.hashing import digest
from curlora.model.learner import Learner
from curlora.model.memory import LESS_MEMORY, weight_bytes
from curlora.model.tensors import DivergedError, is_out_of_memory
from curlora.progress import Progress
from curlora.repair.card import repair_card
from curlora.repair.checking import Checker
from curlora.repair.kept_tasks import TaskScorer
from curlora.repair.results import Repair, alike_finding, model_problems, task_problems
from curlora.repair.rounds import Rounds
from curlora.repair.scaled import Scaled, is_whole
from curlora.repair.sources import FineTune
from curlora.repair.training import RATES, START_SCALE, Trial, distill, try_model
from curlora.store.disk_space import require_disk_space
from curlora.store.files import LOCK, exclusive, storing, write_atomically, write_json
from curlora.store.whole_folder import move_into_place, writing_whole_folder
from curlora.targets.saved_base import SavedBase

# A round whose trial is within both of these KL divergences is the last.
_CLOSE_TO_BASE = 0.15
_CLOSE_TO_TEACHER = 0.05
# Reasons against a model that would stand however it was trained.
_NOT_IN_THE_WEIGHTS = (
    "too-little-asked",
    "config-differs",
    "end-token-differs",
    "template-differs",
    "settings-not-read",
)


def run_attempts(
    source: FineTune,
    prompts_file: Path | None,
    system: str | None,
    scale: float | None,
    out: Path,
    progress: Progress,
) -> Repair:
    """Repair a fine-tune, move the model to its output folder, and return the result.

    Attempts are written to a hidden folder beside `out`, from which an interrupted repair resumes.
    If the model fails its check, it goes to a `.not-mended` folder in place of `out`.

    Args:
        source: The fine-tune, with its base model and its tasks.
        prompts_file: The user's general prompts, or None for the built-in ones.
        system: The value of `--system`.
        scale: If given, only multiply the update by this, and train nothing.
        out: The folder for the repaired model.
        progress: Shows progress and notices.
    """
    prompts, notices = training_prompts(prompts_file, source.is_chat, source.resources.tokenizer)
    for notice in notices:
        progress.say(notice)
    resources = source.resources
    if system and not source.is_chat:
        raise InputError(f"--system: {source.base_name} has no chat template to put it in.")
    if system is None and source.is_chat:
        system = shared_system_prompt([task.data for task in source.tasks])
    if system:
        progress.say(
            "General requests are trained with and without the system prompt, and checked with it."
        )
    task_digests = [
        (task.teacher.digest, task.data.train.digest, task.data.eval.digest)
        for task in source.tasks
    ]
    prompt_texts = [prompt.texts for prompt in prompts]
    settings = (prompt_texts, system, scale, source.loading.model_dump(exclude={"device"}))
    key = digest(resources.identity.key, source.tuned.digest, task_digests, settings)
    target = out.resolve()
    unfinished = target.with_name(f".{target.name}.unfinished")
    work = unfinished / key
    models = Scaled(resources, work / "base.pt")
    _require_disk_space(source, scale, work)
    with _as_input_errors(source):
        scorer = TaskScorer(models, source.tuned, source.tasks, progress)
        rounds = Rounds(models, source.tasks, prompts, system, source.is_chat, work, progress)
        with storing(out):
            unfinished.mkdir(0o700, parents=True, exist_ok=True)  # it holds the task's rows
        with exclusive(unfinished):
            result, folder = _Attempts(source, rounds, scorer, out).best(scale)
            write_json(folder / "repair.json", result)
            write_atomically(
                folder / "README.md", repair_card(result, source.resources.files, folder)
            )
            move_into_place(folder, Path(result.out).resolve())
            shutil.rmtree(work, ignore_errors=True)
    with suppress(OSError):  # a stopped repair of another model may have its work here too
        (unfinished / LOCK).unlink(missing_ok=True)
        unfinished.rmdir()
    return result


def _require_disk_space(source: FineTune, scale: float | None, work: Path) -> None:
    """Raise `InputError` unless the attempts at a whole model fit in `work`, with its base."""
    if not is_whole(source.tuned):
        return
    resources = source.resources
    weights = source.tuned.weights
    saved_in = weights.saved_dtype if isinstance(weights, ModelFiles) else resources.dtype
    attempts = len(RATES) if scale is None else 1
    needed = weight_bytes(resources.files, resources.dtype)
    needed += attempts * weight_bytes(resources.files, saved_in)
    needed -= sum(file.stat().st_size for file in work.rglob("*"))  # from before it was stopped
    require_disk_space(work.parent, needed, "The repair", "Give an --out on another disk.")


def _not_mended_folder(out: Path) -> Path:
    """Return an unused `.not-mended` path beside `out`, for a model that fails its check.

    The separate name keeps a script from loading a model that is still damaged by mistake.
    """
    first = out.with_name(f"{out.name}.not-mended")
    later = (out.with_name(f"{first.name}-{number}") for number in count(2))
    return next(folder for folder in chain([first], later) if not os.path.lexists(folder))


def _damage(model: ModelDiff) -> list[Reason]:
    """Return those reasons against a model that training might remove."""
    return [reason for reason in model.reasons if reason.cause not in _NOT_IN_THE_WEIGHTS]


def _without_quotations(model: ModelDiff) -> ModelDiff:
    """Return a comparison whose reasons quote nothing that the model wrote."""
    reasons = [r.model_copy(update={"examples": [], "detail": r.summary}) for r in model.reasons]
    return model.model_copy(update={"reasons": reasons})


@contextmanager
def _as_input_errors(source: FineTune) -> Iterator[None]:
    """Turn non-finite outputs and out-of-memory errors into an `InputError` with advice."""
    try:
        yield
    except DivergedError as error:
        raise InputError(
            f"{source.name}: {error}, so it cannot be repaired. Give an earlier checkpoint."
        ) from None
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(f"Memory ran out, even one row at a time. {LESS_MEMORY}") from None


@dataclass(frozen=True)
class _Round:
    """A finished round of training: its number from 1, its saved model, and its trial."""

    number: int
    folder: Path
    trial: Trial

    @property
    def keeps_tasks(self) -> bool:
        return self.trial.task_loss <= _CLOSE_TO_TEACHER


@dataclass(frozen=True)
class _Attempts:
    """Writes the attempts at one repair, and checks the one that is chosen.

    Args:
        source: The fine-tune to repair.
        rounds: Gives the rows to train on, and those to try the results on.
        scorer: Scores models on the tasks' held-out rows.
        out: The folder that the user asked for.
    """

    source: FineTune
    rounds: Rounds
    scorer: TaskScorer
    out: Path

    def best(self, scale: float | None) -> tuple[Repair, Path]:
        """Return the result of the repair, and the folder with its model.

        A fine-tune whose weights show no damage stays as it is. Any other is trained or, if
        `scale` is given, only has its update multiplied by that.
        """
        if scale is not None:
            return self._check(self._write_scaled(scale), scale)
        if all(reason.status == "inconclusive" for reason in _damage(self._before)):
            result, folder = self._check(self._write_scaled(1.0), 1.0)
            if not _damage(result.after):
                return result, folder
            shutil.rmtree(folder)
        with self._training_precision():
            chosen = self._train()
        return self._check(chosen.folder, START_SCALE, chosen.number * self.rounds.steps)

    @contextmanager
    def _training_precision(self) -> Iterator[None]:
        """Load the base model in the precision to train in. Checks keep the exact one."""
        resources = self.source.resources
        exact = resources.dtype
        if self.source.trains_in_mixed_precision:
            resources.free_model()
            resources.dtype = MIXED
        try:
            yield
        finally:
            if resources.dtype != exact:
                resources.free_model()
                resources.dtype = exact

    def _train(self) -> _Round:
        """Train until a round's trial is good enough, and return the best round.

        A round that keeps the tasks is better than any that does not. The check has no part in this
        choice, so it can vouch for the result.
        """
        rounds = self.rounds
        start = self.source.tuned
        tried: list[_Round] = []
        for index in range(len(RATES)):
            try:
                train = partial(distill, rounds, start, index)
                folder = self._write_once(f"round-{index}", START_SCALE, train)
                start = self._checkpoint_in(folder)
                trial = try_model(rounds, start)
            except DivergedError:
                if not tried:
                    raise
                break
            latest = _Round(index + 1, folder, trial)
            tried.append(latest)
            rounds.progress.say(
                f"After round {latest.number}, its KL divergence is {format_nats(trial.damage)} "
                "from the base on the worst kind of request, and "
                f"{format_nats(trial.task_loss)} from the fine-tune on the task."
            )
            if trial.damage <= _CLOSE_TO_BASE and latest.keeps_tasks:
                break
        candidates = [each for each in tried if each.keeps_tasks] or tried
        return min(candidates, key=lambda each: each.trial.damage + each.trial.task_loss)

    def _write_scaled(self, scale: float) -> Path:
        """Save the fine-tune with its update multiplied by `scale`, and return the folder."""
        opened = partial(self.rounds.models.open, self.source.tuned, scale)
        return self._write_once(f"shrunk-{scale}", scale, opened)

    def _write_once(
        self, name: str, scale: float, opened: Callable[[], AbstractContextManager[Learner]]
    ) -> Path:
        """Save the model that `opened` yields as the attempt `name`, and return its folder.

        If an interrupted repair has already saved this attempt, the model is not opened at all.
        """
        folder = self.rounds.work / name / "repaired"
        if not folder.exists():
            with opened() as learner, writing_whole_folder(folder) as scratch:
                self.source.write(learner, scale, scratch)
        return folder

    def _checkpoint_in(self, folder: Path) -> Checkpoint:
        return find_checkpoints(self.source.resources, [str(folder)])[0]

    def _check(self, folder: Path, scale: float, steps: int = 0) -> tuple[Repair, Path]:
        """Measure a saved attempt against the base and on its tasks. Return (result, folder).

        The model is loaded from its files, since saving may have rounded its weights. `scale` and
        `steps` say how the attempt was made.
        """
        tasks = self.scorer.scores(self._checkpoint_in(folder))
        checker = self._checker
        self.source.resources.free_model()
        for out in (self.out, _not_mended_folder(self.out)):
            # Findings name the model and its folder, and the folder depends on the verdict. The
            # second comparison only rewords them, as every reply is in the cache by then.
            found = checker.compare(str(folder), out.resolve().name, shown=str(out))
            after = found.models[0]
            problems = [*model_problems(after), *task_problems(tasks)]
            if not problems:
                break
        # The result is saved with the model, and a model's answers may quote its training rows.
        findings = [
            finding.model_copy(update={"examples": []})
            for finding in (*found.findings, *self.source.findings)
            if finding.code != "house-style"
        ]
        if steps and problems:
            findings += self._alike_findings()
        result = Repair(
            base=self.source.base_name,
            out=str(out),
            scale=scale,
            steps=steps,
            quantize=self.source.resources.files.settings.quantize,
            before=_without_quotations(self._before),
            after=_without_quotations(after),
            tasks=tasks,
            problems=problems,
            findings=findings,
            evidence=after.reasons,
        )
        return result, folder

    def _alike_findings(self) -> list[DiffFinding]:
        """Return a finding for each task whose prompts cannot be told from general prompts."""
        findings = []
        for task in self.source.tasks:
            data = task.data
            if data.task.spec.has_head:
                continue
            finding = alike_finding(
                data.name, data.train.examples, self.rounds.prompts, self.source.is_chat
            )
            if finding:
                findings.append(finding)
        return findings

    @cached_property
    def _before(self) -> ModelDiff:
        """The fine-tune against the base model, on drift and near its task alone."""
        checker = self._checker
        self.source.resources.free_model()
        [title] = distinct_titles([self.source.name])
        return checker.glance(self.source.name, title)

    @cached_property
    def _checker(self) -> Checker:
        """The `Checker` that compares saved attempts with the base model."""
        resources = self.source.resources
        base = SavedBase(resources.files, self.source.loading)
        resources.free_model()
        base.load(Progress())
        base.shared.free_model()
        resources.tokenizer.thinks_unasked = base.tokenizer.thinks_unasked
        rounds = self.rounds
        tasks = self.scorer.held_out()
        return Checker(base, rounds.system, tasks, rounds.work / "checks", rounds.progress)
