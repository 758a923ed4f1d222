"""Score a task with a newly fitted head, to tell forgetting in the head from in the model."""

from collections.abc import Iterable

import torch

from curlora.config.methods import RIDGE_FEATURES
from curlora.hashing import stream_seed
from curlora.model.learner import Learner
from curlora.model.ridge import RidgeHead
from curlora.progress import Progress
from curlora.store.measurements import EvalItem, Predictions
from curlora.tasks.base import Task
from curlora.tasks.head import HeadTask


class Refitter:
    """Fits a new ridge head on a learner's features. The learner's existing head is not changed.

    The new head is fitted to every task that shares the head, including tasks not yet trained on.
    So it has the same rows and classes at each stage, and only the model can change its score.

    Args:
        tasks: The experiment's tasks. Those without a head are ignored.
        progress: Shows a bar for fitting and for scoring.
    """

    def __init__(self, tasks: Iterable[Task], progress: Progress) -> None:
        self._tasks = {task.name: task for task in tasks if isinstance(task, HeadTask)}
        self._progress = progress
        self._latest: dict[str, RidgeHead] = {}

    def predict(self, learner: Learner, item: EvalItem) -> Predictions:
        """Score a task's evaluation split with a ridge head fitted on the learner's features.

        Args:
            learner: The model that gives the features.
            item: Names the task. Its key starts with the head's key, so tasks that share a head
                reuse the latest fit.
        """
        task = self._tasks[item.name]
        key = item.key.partition(":")[0]  # see `Keys.refit`
        if key not in self._latest:
            self._latest = {key: self._fit(learner, task.head_name)}
        title = f"{learner.title}: score {task.name} with a new head"
        with self._progress.activity(title, len(task.data.eval)) as advance:
            return task.predict_with(self._latest[key], learner, task.data.eval, advance)

    def _fit(self, learner: Learner, name: str) -> RidgeHead:
        """Return a ridge head fitted on the training rows of the tasks that use the head `name`.

        Tasks that are only watched, and never trained on, are left out.
        """
        tasks = [t for t in self._tasks.values() if t.head_name == name and not t.data.task.watch]
        random = torch.Generator().manual_seed(stream_seed(0, "refit"))  # runs share some results
        head = RidgeHead.empty(learner.model.width, RIDGE_FEATURES, random)
        rows = sum(len(task.rows) for task in tasks)
        with self._progress.activity(f"{learner.title}: fit a new head", rows) as advance:
            for task in tasks:
                head = task.add_rows(head, learner, advance)
            head.solve()
        return head
