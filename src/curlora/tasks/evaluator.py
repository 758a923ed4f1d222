"""Score a model on tasks, and measure its perplexity on texts."""

import math
import sys
from collections.abc import Iterable
from functools import partial

import numpy as np

from curlora.chat.model_tokenizer import ModelTokenizer
from curlora.data.texts import MaskedText, TextData, Window, WindowedText
from curlora.model.backbone import Backbone
from curlora.model.learner import Learner
from curlora.model.tensors import DivergedError
from curlora.progress import Advance, Progress, ignore
from curlora.runtime import runtime
from curlora.store.measurements import POSITION_ENDS, EvalItem, Predictions, Windows
from curlora.tasks.base import Task
from curlora.tasks.refit import Refitter

_LARGEST_LOSS = math.log(sys.float_info.max) / 2  # leaves room for a ratio and its interval


class Evaluator:
    """Measures any learner on a fixed set of tasks and texts. It needs no run and no folder.

    Args:
        tasks: The tasks to score.
        texts: The texts to measure perplexity on.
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
        self._refitter = Refitter(self.tasks.values(), self._progress)

    def run(self, learner: Learner, item: EvalItem) -> Predictions | Windows:
        """Score a learner on one task split, or measure the learner's perplexity on one text.

        Args:
            learner: The model to measure, with the heads that the item's task needs.
            item: A split of one of the tasks, or one of the texts.
        Returns:
            `Predictions` for a task, and `Windows` for a text's perplexity.
        """
        if item.kind == "refit":
            return self._refitter.predict(learner, item)
        if item.task:
            task = self.tasks[item.task]
            split = task.data.dev if item.kind == "dev" else task.data.eval
            assert split is not None
            title = f"{learner.title}: score {task.name}"
            with self._progress.activity(title, len(split)) as advance:
                return task.predict(learner, split, advance)
        text = self.texts[item.name]
        title = f"{learner.title}: {item.kind} of {item.name}"
        with self._progress.activity(title, text.scored_tokens) as advance:
            return score_windows(learner.model, text, advance)


def score_windows(model: Backbone, text: WindowedText, advance: Advance = ignore) -> Windows:
    """Return the log-likelihood of each window of a text, from which perplexity is computed.

    Args:
        model: The model to measure.
        text: The tokenized text, cut into windows.
        advance: Called with the number of tokens that have just been scored.
    Returns:
        Each window's total log-likelihood and token count. Unless the text is masked for an
        encoder, both are also broken down by ranges of position within the window.
    """

    def score(window: Window) -> tuple[float, np.ndarray, np.ndarray]:
        """Return a window's log-likelihood, then its sums and token counts by position range."""
        log_probs = model.log_probs([window.tokens], [window.scored]).cpu().double()
        total = log_probs.sum().item()
        mean_loss = -total / window.scored
        if math.isnan(mean_loss) or mean_loss >= _LARGEST_LOSS:
            raise DivergedError("the perplexity is not finite")
        spans = np.digitize(np.arange(len(window.tokens))[-window.scored :], POSITION_ENDS)
        count = partial(np.bincount, spans, minlength=len(POSITION_ENDS) + 1)
        return total, count(log_probs.numpy()), count()

    with model.eval_mode():
        results = runtime().share(score, text, advance, size=lambda window: window.scored)
    totals, sums, counts = zip(*results, strict=True)
    if isinstance(text, MaskedText):  # each token has the whole window as its context
        return Windows(np.array(totals), np.sum(counts, 1))
    return Windows(np.array(totals), np.sum(counts, 1), np.array(sums), np.array(counts))
