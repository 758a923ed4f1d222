"""Apply an amendment to every stage of a run: to its head, and to its stored predictions.

Earlier stages are amended too. Otherwise they could still predict a retired class, and the
difference between two stages' sums would give a removed row back.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch

from curlora.checkpoints.snapshots import Snapshot
from curlora.data.amendments import Amendment, amended_classes, retired_classes
from curlora.data.examples import Example, Split, TaskData
from curlora.errors import InputError
from curlora.experiment.amending.predictions import amend_predictions
from curlora.experiment.runner.stored import Stored
from curlora.model.ridge import RidgeHead
from curlora.progress import Progress
from curlora.store import files
from curlora.store.folder import StageFolder
from curlora.store.measurements import EvalItem, Predictions
from curlora.store.transaction import Transaction
from curlora.tasks.head import HeadTask, token_hash


@dataclass
class RunAmender:
    """Writes one run's amended files into a transaction.

    Args:
        stored: The run. Its model is loaded only if rows have to be encoded.
        amendment: What to change. Tasks that cannot be scored again are added to it.
        tasks: The head's tasks by name, with the amendment applied.
        learned: The training rows to take out, by task.
        needs_scoring: Whether the new predictions cannot be worked out from the stored ones.
        change: Collects the new files.
    """

    stored: Stored
    amendment: Amendment
    tasks: Mapping[str, TaskData]
    learned: Mapping[str, Sequence[Example]]
    needs_scoring: bool
    change: Transaction
    _features: dict[str, torch.Tensor] = field(default_factory=dict)

    def amend(self, progress: Progress) -> None:
        """Amend each stage in turn, and then the run's plan, which may have lost evaluations."""
        folder, run = self.stored.folder, self.stored.run
        stages = folder.stages(run)
        trained: list[str] = []
        self._amend_evaluations(folder.bare(run), None, is_last=False)
        with progress.activity(f"{run.title}: amend", len(stages)) as advance:
            for stage in stages:
                trained += stage.plan.tasks
                weights = self._amend_weights(stage, trained)
                self._amend_evaluations(stage, weights, is_last=stage is stages[-1])
                advance(1)
        if self.amendment.removed and run.status == "failed":  # its error may quote a row
            run.problem = "it failed"
            self.change.delete([folder.error_file(run.id)])
        files.write_record(self.change.staged(folder.run_file(run.id)), run)

    def _amend_weights(self, stage: StageFolder, trained: Sequence[str]) -> Snapshot | None:
        """Amend the head of a stage that has learned the tasks `trained`, and return its weights.

        Returns None if the stage has no such head.
        """
        amendment, name = self.amendment, str(self.amendment.head)
        changes_weights = amendment.renamed or self.learned
        if not (stage.weights_file.exists() and (changes_weights or self.needs_scoring)):
            return None
        weights = Snapshot.read(stage.weights_file)
        before = weights.notes["heads"].get(name)
        if not before:
            return None
        classes = amended_classes(before, [amendment])
        removed_from = [task for task in trained if task in self.learned]
        if removed_from or len(classes) < len(before):
            head = self._solved_again(weights, removed_from)
            if not head:  # all that it had learned is removed
                self.change.delete([stage.weights_file])
                for item in stage.plan.items:
                    if item.task in self.tasks:
                        self._drop(stage, item)
                return None
            weights = weights.with_head(name, head.classes, head.state())
        elif classes != before:
            weights = weights.with_head(name, classes, {})
        else:
            return weights
        weights.write(self.change.staged(stage.weights_file))
        return weights

    def _solved_again(self, weights: Snapshot, removed_from: Sequence[str]) -> RidgeHead | None:
        """Return a ridge head without some tasks' removed rows, and with its classes regrouped.

        Returns None if it has no row left.
        """
        head = weights.heads()[str(self.amendment.head)]
        assert isinstance(head, RidgeHead)
        for task in removed_from:
            head = self._without_rows(head, task)
        if not head.sums.counts.any():
            return None
        staying = (name for name in head.classes if name not in self.amendment.emptied)
        head = head.regrouped({name: self.amendment.new_name(name) for name in staying})
        head.solve()
        return head

    def _without_rows(self, head: RidgeHead, name: str) -> RidgeHead:
        """Return a head whose sums lack the rows that are removed from the task `name`."""
        examples, task = self.learned[name], self._head_tasks[name]
        rows = task.encode(examples)
        labels, hashes = [row.label for row in examples], list(map(token_hash, rows))
        missing = head.never_added(labels, hashes)
        if missing:
            where = examples[missing[0]].where
            raise InputError(
                f"{where}: was learned with other capitals or spaces, which this "
                "model tells apart. Write it as it was learned. Nothing was changed."
            )
        if name not in self._features:
            with self.stored.restored(Snapshot.empty(), None) as learner:
                self._features[name] = task.features(learner, rows)
        return head.remove(self._features[name], labels, hashes)

    def _amend_evaluations(
        self, stage: StageFolder, weights: Snapshot | None, is_last: bool
    ) -> None:
        """Replace a stage's predictions with those of its amended `weights`, if it has any."""
        # What is not in the plan would be stale if a later plan asked for it.
        unplanned = self.tasks.keys() - stage.plan.upcoming.keys()
        self.change.delete(stage.evaluation_file(EvalItem("upcoming", name)) for name in unplanned)
        for item in stage.plan.items:
            if item.task not in self.tasks or not stage.holds(item):
                continue
            rows = self._predictions(stage, item, weights, is_last)
            if rows:
                file = self.change.staged(stage.evaluation_file(item))
                files.write_predictions(file, rows, item.key)
            else:
                self._drop(stage, item)

    def _predictions(
        self, stage: StageFolder, item: EvalItem, weights: Snapshot | None, is_last: bool
    ) -> Predictions | None:
        """Return the new result of one evaluation, or None if there can be none."""
        data = self.tasks[item.name]
        split = data.dev if item.kind == "dev" else data.eval
        if not split or (self.needs_scoring and item.kind == "refit"):  # `run` makes that anew
            return None
        if self.needs_scoring and weights and split.examples:
            return self._score(weights, item.name, split)
        if self.needs_scoring:
            if item.name not in self.amendment.not_rescored:
                self.amendment.not_rescored.append(item.name)
            # An earlier score may stay as history. These would be taken for the amended head's.
            if is_last or item.kind == "upcoming" or self._brings_a_class_back:
                return None
        table = files.read_table(stage.evaluation_file(item), item.key)
        stored = files.as_predictions(table)
        return amend_predictions(stored, self.amendment, data.retired, set(split.ids))

    def _score(self, weights: Snapshot, name: str, split: Split) -> Predictions | None:
        """Score amended weights on a split of the task `name`, unless all classes are retired."""
        if self.tasks[name].retired.issuperset(weights.notes["heads"][self.amendment.head]):
            return None
        with self.stored.restored(weights, name) as learner:
            return self._head_tasks[name].predict(learner, split)

    @property
    def _brings_a_class_back(self) -> bool:
        """Whether a retired class is renamed, whose rows and outputs the stored results lack."""
        retired = retired_classes(self.amendment.head, self.stored.manifest.amendments)
        return not retired.isdisjoint(self.amendment.renamed)

    def _drop(self, stage: StageFolder, item: EvalItem) -> None:
        """Delete an evaluation, and take it out of the stage's plan."""
        self.change.delete([stage.evaluation_file(item)])
        stage.plan.drop(item)

    @cached_property
    def _head_tasks(self) -> dict[str, HeadTask]:
        """The tasks, which keep a frozen model's features from one stage to the next."""
        stored = self.stored
        return {
            info.name: HeadTask(self.tasks[info.name], stored.training(info), stored.tokenizer)
            for info in stored.manifest.tasks
            if info.name in self.tasks
        }
