"""Score a model on tasks, and measure its perplexity and drift on texts."""

import math
import sys
from collections.abc import Iterable

import numpy as np

from curlora.data.model_tokenizer import ModelTokenizer
from curlora.data.texts import TextData, WindowedText
from curlora.evaluation.drift import drift
from curlora.model.language_model import LanguageModel
from curlora.model.learner import Learner
from curlora.model.tensors import DivergedError, require_finite
from curlora.progress import Advance, Progress, ignore
from curlora.store.types import POSITION_ENDS, Drift, EvalItem, Predictions, Windows
from curlora.tasks.base import Task

_LARGEST_LOSS = math.log(sys.float_info.max) / 2  # leaves room for a ratio and its interval


class Evaluator:
    """Measures any learner on a fixed set of tasks and texts. It needs no run and no folder.

    Args:
        tasks: The tasks to score.
        texts: The texts to measure perplexity or drift on.
        tokenizer: Encodes the texts. Every learner must share its vocabulary.
        progress: Shows a bar for each measurement. By default nothing is shown.
    """

    def __init__(
        self,
        tasks: Iterable[Task],
        texts: Iterable[TextData],
        tokenizer: ModelTokenizer,
        progress: Progress | None = None,
    ) -> None:
        self.tasks = {task.name: task for task in tasks}
        self.texts = {text.name: tokenizer.windows(text) for text in texts}
        self._progress = progress or Progress()

    def run(
        self, learner: Learner, item: EvalItem, base: LanguageModel | None = None
    ) -> Predictions | Windows | Drift:
        """Measure one item.

        Args:
            learner: The model to measure, with the heads that the item's task needs.
            item: A split of one of the tasks, or one of the texts.
            base: What drift is measured from. By default the learner with its adapter disabled.
        Returns:
            `Predictions` for a task, `Windows` for perplexity, and `Drift` for drift.
        """
        if item.task:
            task = self.tasks[item.task]
            split = task.data.dev if item.kind == "dev" else task.data.eval
            assert split is not None
            title = f"{learner.title}: score {task.name}"
            with self._progress.activity(title, len(split)) as advance:
                return task.predict(learner, split, advance)
        text, title = self.texts[item.name], f"{learner.title}: {item.kind} of {item.name}"
        with self._progress.activity(title, text.scored_tokens) as advance:
            if item.kind == "drift":
                return _drift_windows(learner, base, text, advance)
            return score_windows(learner.model, text, advance)


def score_windows(model: LanguageModel, text: WindowedText, advance: Advance = ignore) -> Windows:
    """Return each window's log-likelihood, whole and by position, from which perplexity follows."""
    totals, sums, counts = [], [], []
    with model.eval_mode():
        for window in text:
            log_probs = model.log_probs([window.tokens], [window.scored]).cpu().double()
            totals.append(log_probs.sum().item())
            if not -totals[-1] / window.scored < _LARGEST_LOSS:
                raise DivergedError("the perplexity is not finite")
            spans = np.digitize(np.arange(len(window.tokens))[-window.scored :], POSITION_ENDS)
            sums.append(np.bincount(spans, log_probs.numpy(), len(POSITION_ENDS) + 1))
            counts.append(np.bincount(spans, minlength=len(POSITION_ENDS) + 1))
            advance(window.scored)
    return Windows(np.array(totals), np.sum(counts, 1), np.array(sums), np.array(counts))


def _drift_windows(
    learner: Learner, base: LanguageModel | None, text: WindowedText, advance: Advance
) -> Drift:
    sums, counts = [], []
    with learner.model.eval_mode():
        for window in text:
            values = drift(learner, [window.tokens[:-1]], [window.scored], base)
            sums.append(require_finite(values, "the divergences").cpu().double().sum().item())
            counts.append(window.scored)
            advance(window.scored)
    return Drift(np.array(sums), np.array(counts))
