"""The controls, which leave the model as it is: `frozen`, `probe` and `ridge`.

A head that AdamW trains for a few epochs is far from its optimum, so an adapter can beat `frozen`
without having learned anything that the model did not already know.
"""

import warnings
from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, StratifiedKFold
from sklearn.preprocessing import StandardScaler

from curlora.hashing import stream_seed
from curlora.model.head import NEVER, Head
from curlora.model.learner import Adapter, Learner
from curlora.model.ridge import RidgeHead
from curlora.model.tensors import require_finite
from curlora.tasks.base import Task
from curlora.tasks.head import HeadTask
from curlora.training.step import StepHooks
from curlora.training.trainer import Trainer

_FOLDS = 5
_INVERSE_PENALTIES = np.logspace(-4, 2, 13)
_PATIENCE = 2


class NoAdapter(Adapter):
    """Leaves the model as it is, so that only the heads train."""


class HeadFit(Trainer):
    """A trainer that fits each classification head to convergence, in one step for each head."""

    def __init__(self, learner: Learner, tasks: Sequence[Task], hooks: StepHooks) -> None:
        super().__init__(learner, tasks, hooks)
        self._by_head: dict[str, list[HeadTask]] = {}
        for task in tasks:
            if isinstance(task, HeadTask):
                self._by_head.setdefault(task.head_name, []).append(task)
        self.steps = len(self._by_head)

    def step(self) -> None:
        """Fit the next head to its tasks, put it in the learner, and log its loss."""
        name, tasks = list(self._by_head.items())[len(self.log)]
        head, loss = self._fit(name, tasks)
        self.learner.heads[name] = head.to(self.learner.model.device)
        self.tokens += sum(len(row.tokens) for task in tasks for row in task.rows)
        self.log.append({"task": tasks[0].name, "learning_rate": 0.0, "loss": loss})

    @abstractmethod
    def _fit(self, name: str, tasks: list[HeadTask]) -> tuple[Head, float]:
        """Fit the head called `name` to this stage's `tasks`, and return the head and its loss."""


class RidgeFit(HeadFit):
    """Fits ridge heads in closed form, adding each stage's rows to the accumulated statistics."""

    def _fit(self, name: str, tasks: list[HeadTask]) -> tuple[Head, float]:
        """Add the tasks' rows to the named ridge head, solve it, and return it with its loss."""
        learner = self.learner
        head = learner.heads[name]
        if not isinstance(head, RidgeHead):
            features = learner.adapter.options["features"]
            random = learner.random(name, "ridge")
            head = RidgeHead.empty(learner.model.width, features, random).extended(head)
        for task in tasks:
            head = task.add_rows(head, learner)
        return head, head.solve()


class LogisticFit(HeadFit):
    """Fits a new logistic-regression head (a linear probe) to the current stage's rows alone."""

    def _fit(self, name: str, tasks: list[HeadTask]) -> tuple[Head, float]:
        """Return a logistic-regression head fitted to the tasks' features, and its mean loss."""
        classes = self.learner.heads[name].classes
        features = torch.cat([task.features(self.learner, task.rows) for task in tasks])
        examples = [example for task in tasks for example in task.data.train.examples]
        labels = np.array([classes.index(example.label) for example in examples])
        seed = stream_seed(self.learner.seed, tasks[0].name, "folds") % 2**32
        return fit_head(features, labels, classes, [example.group for example in examples], seed)


def fit_head(
    features: torch.Tensor,
    labels: np.ndarray,
    classes: list[str],
    groups: list[str | None],
    seed: int,
) -> tuple[Head, float]:
    """Fit a standardised logistic regression, with its penalty chosen by cross-validation.

    Args:
        features: Hidden states of shape (rows, width), on the CPU.
        labels: Each row's index into `classes`, with shape (rows,).
        classes: The head's outputs.
        groups: Each row's group, or None for each. A group is never split between folds.
        seed: Decides the folds.
    Returns:
        The head, and its mean loss on these rows.
    """
    if len(set(labels)) == 1:  # as when a shared head gains one class
        bias = torch.where(torch.arange(len(classes)) == labels[0], 0.0, NEVER)
        return Head(classes, torch.zeros(len(classes), features.shape[1]), bias), 0.0
    scaler = StandardScaler()
    x = scaler.fit_transform(require_finite(features, "the features").double().numpy())
    inverse_penalty = choose_inverse_penalty(x, labels, _folds(labels, groups, seed))
    fit = LogisticRegression(C=inverse_penalty, tol=1e-7, max_iter=10_000).fit(x, labels)
    return _as_head(fit, scaler, classes), _total_loss(fit, x, labels) / len(labels)


def choose_inverse_penalty(
    x: np.ndarray, labels: np.ndarray, folds: list[tuple[np.ndarray, np.ndarray]]
) -> float:
    """Return the logistic regression's `C` with the lowest cross-validated log loss.

    Values are tried from the strongest penalty to the weakest, until two in a row bring no
    improvement.

    Args:
        x: Standardised features, of shape (rows, width).
        labels: Each row's class index.
        folds: The training and held-out row indices of each fold. With no folds, 1.0 is returned.
    """
    if not folds:
        return 1.0
    fits = [LogisticRegression(max_iter=1000, warm_start=True) for _ in folds]
    losses = []
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        for inverse_penalty in _INVERSE_PENALTIES:
            losses.append(0.0)
            for fit, (train, held_out) in zip(fits, folds, strict=True):
                fit.set_params(C=inverse_penalty).fit(x[train], labels[train])
                losses[-1] += _total_loss(fit, x[held_out], labels[held_out])
            if len(losses) - np.argmin(losses) > _PATIENCE:
                break
    return float(_INVERSE_PENALTIES[np.argmin(losses)])


def _folds(
    labels: np.ndarray, groups: list[str | None], seed: int
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the (training, held-out) row indices of up to five cross-validation folds.

    Folds keep groups together if the rows have groups, and are stratified otherwise. A fold that
    would train on one class is dropped.
    """
    grouped = groups[0] is not None
    count = min(_FOLDS, len(set(groups)) if grouped else np.bincount(labels).max())
    if count < 2:
        return []
    splitter_class = GroupKFold if grouped else StratifiedKFold
    splitter = splitter_class(count, shuffle=True, random_state=seed)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # about rare classes
        folds = list(splitter.split(labels, labels, groups if grouped else None))
    return [fold for fold in folds if len(set(labels[fold[0]])) > 1]


def _total_loss(fit: LogisticRegression, x: np.ndarray, labels: np.ndarray) -> float:
    """Return a fitted regression's summed log loss, over the rows whose class it was trained on."""
    is_gold = labels[:, None] == fit.classes_
    return float(-np.log(fit.predict_proba(x)[is_gold].clip(min=1e-300)).sum())


def _as_head(fit: LogisticRegression, scaler: StandardScaler, classes: list[str]) -> Head:
    """Convert a fitted logistic regression to a `Head`, folding the scaler into its weights.

    A class that was not in the training rows gets a bias that rules it out.
    """
    slopes = fit.coef_ / scaler.scale_
    intercepts = fit.intercept_ - slopes @ scaler.mean_
    weight = np.zeros((len(classes), slopes.shape[1]))
    bias = np.full(len(classes), NEVER)
    bias[fit.classes_] = 0
    fitted = fit.classes_[-len(slopes) :]  # with two classes, only the second has coefficients
    weight[fitted], bias[fitted] = slopes, intercepts
    return Head(classes, torch.tensor(weight).float(), torch.tensor(bias).float())
