"""`curlora.Classifier`: load a trained classifier once, and call it on texts."""

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import overload

import torch

from curlora.data.examples import Example
from curlora.errors import InputError
from curlora.experiment.api.predict import Prediction, abstention_threshold, class_predictions
from curlora.experiment.api.prepare import open_stored
from curlora.model.tensors import require_finite
from curlora.tasks.head import HeadTask


class Classifier:
    """A classifier from a run folder, which stays in memory and answers as `predict` would.

    Args:
        folder: The run folder.
        coverage: Give no class to a text below the threshold that keeps this share of the
            held-out rows. By default every text gets one.
        task: The task or the head. By default the one that was trained last.
        method: The method, as `--method` names it. By default the only one besides the controls.
        seed: The run's seed. By default the first.
        order: The number of the run's task order. By default the first.
        stage: A stage's number, or the task that it trained. By default the last.
        model: Where the base model is, if it has moved.
        device: `auto` (CUDA if there is one, else the CPU), or any of torch's device names.
    """

    def __init__(
        self,
        folder: str | PathLike[str],
        *,
        coverage: float | None = None,
        task: str | None = None,
        method: str | None = None,
        seed: int | None = None,
        order: int | None = None,
        stage: str | int | None = None,
        model: str | PathLike[str] | None = None,
        device: str = "auto",
    ) -> None:
        self._stored, number = open_stored(folder, method, seed, order, stage, model, device)
        info = self._stored.task_info(number, task)
        if not info.head:
            raise InputError(f"{info.name}: has no classification head. Use `curlora.predict`.")
        self.threshold = abstention_threshold(self._stored, number, info, coverage)
        """The least probability at which a text gets a class."""
        with self._stored.load(number, info.name) as self._learner:
            head_task = self._stored.task(info)
        assert isinstance(head_task, HeadTask)
        self._task = head_task
        self._head = self._learner.heads[info.head]
        self._learner.model.network.eval()
        self.classes = list(self._head.classes)
        """The classes that it can predict."""

    @overload
    def __call__(self, texts: str) -> Prediction: ...  # type: ignore[overload-overlap]

    @overload
    def __call__(self, texts: Iterable[str | Sequence[str]]) -> list[Prediction]: ...

    def __call__(self, texts: str | Iterable[str | Sequence[str]]) -> Prediction | list[Prediction]:
        """Return the prediction for one text, or a list with one for each of several.

        Args:
            texts: A text, or a list of them. If the task reads two columns, a list of pairs. A
                text that is blank gets an empty prediction.
        """
        if isinstance(texts, str):
            return self([texts])[0]
        is_table = isinstance(texts, Mapping) or hasattr(texts, "columns")  # would give its keys
        if is_table or not isinstance(texts, Iterable):
            raise InputError(f"Give a text or a list of texts, and not a {type(texts).__name__}.")
        examples = [self._example(number, row) for number, row in enumerate(texts)]
        filled = [row for row in examples if any(text.strip() for text in row.texts)]
        answers = dict(zip((row.id for row in filled), self._classify(filled), strict=True))
        return [answers.get(row.id) or Prediction("", {}) for row in examples]

    def _example(self, number: int, row: object) -> Example:
        """Return one of the caller's rows as an `Example`, or raise `InputError` if it is none."""
        columns, where = self._task.data.task.text, f"text {number + 1}"
        parts = tuple(row) if isinstance(row, list | tuple) else (row,)
        if len(parts) != len(columns) or not all(isinstance(part, str) for part in parts):
            wanted = "a string" if len(columns) == 1 else f"strings for {', '.join(columns)}"
            raise InputError(f"{where}: is a {type(row).__name__}, and should be {wanted}.")
        try:
            "".join(parts).encode()
        except UnicodeEncodeError:
            raise InputError(f"{where}: has half of a character. Decode it again.") from None
        return Example(str(number), parts, "", where)

    def _classify(self, examples: list[Example]) -> list[Prediction]:
        """Return the prediction for each of some rows that are not blank."""
        if not examples:
            return []
        task, rows = self._task, self._task.encode(examples)
        with torch.no_grad():
            # For one row, sorting, batching and switching modes would take a tenth of the time.
            read = task.read if len(rows) == 1 else task.features
            logits = require_finite(self._head(read(self._learner, rows)), "the logits")
        return class_predictions(self.classes, logits.softmax(1).tolist(), self.threshold)
