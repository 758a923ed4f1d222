"""Score a model on tasks, and measure its perplexity and drift on texts."""

import math
import sys
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from curlora.data.model_tokenizer import ModelTokenizer
from curlora.data.texts import MaskedText, TextData, Window, WindowedText
from curlora.evaluation.drift import Reference
from curlora.evaluation.refit import Refitter
from curlora.model.backbone import Backbone
from curlora.model.learner import Learner
from curlora.model.tensors import DivergedError
from curlora.progress import Advance, Progress, ignore
from curlora.runtime import runtime
from curlora.store.types import POSITION_ENDS, Drift, EvalItem, Predictions, Windows
from curlora.suite.checks import Reply
from curlora.tasks.base import Task
from curlora.tasks.checks import CheckTask

_LARGEST_LOSS = math.log(sys.float_info.max) / 2  # leaves room for a ratio and its interval


class Evaluator:
    """Measures any learner on a fixed set of tasks and texts. It needs no run and no folder.

    Args:
        tasks: The tasks to score.
        texts: The texts to measure perplexity on.
        tokenizer: Encodes the texts. Every learner must share its vocabulary.
        progress: Shows a bar for each measurement. By default nothing is shown.
        drift: What to measure drift on: prompts, on the base model's answers to them, or texts.
    """

    def __init__(
        self,
        tasks: Iterable[Task],
        texts: Iterable[TextData],
        tokenizer: ModelTokenizer,
        progress: Progress | None = None,
        drift: Iterable[CheckTask | TextData] = (),
    ) -> None:
        self.tasks = {task.name: task for task in tasks}
        self.texts = {text.name: tokenizer.windows(text) for text in texts}
        self._progress = progress or Progress()
        self._refitter = Refitter(self.tasks.values(), self._progress)
        self._sources = {
            s.name: s if isinstance(s, CheckTask) else tokenizer.windows(s) for s in drift
        }
        self.references: dict[str, Reference] = {}
        """The base model on each source of drift. `record_base` makes one."""

    def run(self, learner: Learner, item: EvalItem) -> Predictions | Windows | Drift:
        """Measure one item.

        Args:
            learner: The model to measure, with the heads that the item's task needs.
            item: A split of one of the tasks, one of the texts, or a source of drift. Drift is
                measured from `references`; without an entry there, this learner is the base.
        Returns:
            `Predictions` for a task, `Windows` for perplexity, and `Drift` for drift.
        """
        if item.kind == "drift":
            return self._drift(learner, item.name)
        if item.kind == "refit":
            return self._refitter.predict(learner, item)
        if item.task:
            task = self.tasks[item.task]
            split = task.data.dev if item.kind == "dev" else task.data.eval
            assert split is not None
            title = f"{learner.title}: score {task.name}"
            with self._progress.activity(title, len(split)) as advance:
                return task.predict(learner, split, advance)
        text, title = self.texts[item.name], f"{learner.title}: {item.kind} of {item.name}"
        with self._progress.activity(title, text.scored_tokens) as advance:
            return score_windows(learner.model, text, advance)

    def record_base(self, base: Learner, name: str) -> Reference:
        """Record the base model on a source of drift, and keep that in `references`."""
        source = self._sources[name]
        if isinstance(source, CheckTask):
            pairs = [*zip(source.encoded(source.data.eval), self._ask(base, source), strict=True)]
            # Where an answer ended, the choice to end it counts too.
            sequences = [
                row.tokens + (r.tokens if r.has_ended else r.tokens[:-1]) for row, r in pairs
            ]
            last = [len(reply.tokens) + reply.has_ended for _, reply in pairs]
        else:
            sequences, last = [w.tokens[:-1] for w in source], [w.scored for w in source]
        with self._progress.activity(f"{base.title}: read {name}", len(last)) as advance:
            self.references[name] = Reference.of(
                base.language_model, sequences, last, advance=advance
            )
        return self.references[name]

    def _drift(self, learner: Learner, name: str) -> Drift:
        if reference := self.references.get(name):
            title = f"{learner.title}: drift on {name}"
            with self._progress.activity(title, len(reference.last)) as advance:
                found = reference.measure(learner.language_model, advance)
        else:
            found = self.record_base(learner, name).unchanged()
        if not isinstance(source := self._sources[name], CheckTask):
            return found
        replies = self._ask(learner, source)
        answers = np.array([reply.text for reply in replies], dtype=object)
        return replace(
            found, answer=answers, answer_tokens=np.array([len(r.tokens) for r in replies])
        )

    def _ask(self, learner: Learner, task: CheckTask) -> list[Reply]:
        title = f"{learner.title}: answer the {task.name}"
        with self._progress.activity(title, len(task.data.eval)) as advance:
            return task.ask(learner, task.data.eval, advance)


def score_windows(model: Backbone, text: WindowedText, advance: Advance = ignore) -> Windows:
    """Return each window's log-likelihood, whole and by position, from which perplexity follows."""

    def score(window: Window) -> tuple[float, np.ndarray, np.ndarray]:
        log_probs = model.log_probs([window.tokens], [window.scored]).cpu().double()
        if not -(total := log_probs.sum().item()) / window.scored < _LARGEST_LOSS:
            raise DivergedError("the perplexity is not finite")
        spans = np.digitize(np.arange(len(window.tokens))[-window.scored :], POSITION_ENDS)
        count = partial(np.bincount, spans, minlength=len(POSITION_ENDS) + 1)
        return total, count(log_probs.numpy()), count()

    with model.eval_mode():
        found = runtime().share(score, text, advance, size=lambda window: window.scored)
    totals, sums, counts = zip(*found, strict=True)
    if isinstance(text, MaskedText):  # each token has the whole window as its context
        return Windows(np.array(totals), np.sum(counts, 1))
    return Windows(np.array(totals), np.sum(counts, 1), np.array(sums), np.array(counts))
