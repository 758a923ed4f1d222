"""Update a run folder for a changed experiment: reuse the valid work, and discard the rest."""

from collections.abc import Callable, Collection, Iterable
from itertools import pairwise
from pathlib import Path

from curlora.errors import InputError
from curlora.progress import Progress
from curlora.store import ownership
from curlora.store.conflicts import Conflict, ConflictFinder
from curlora.store.files import write_record
from curlora.store.folder import RunFolder, StageFolder
from curlora.store.manifest import Manifest
from curlora.store.measurements import EvalItem
from curlora.store.run_records import PlannedStage, RunInfo

Replan = Callable[[RunInfo], RunInfo | None]
"""Plans a stored run that the experiment leaves out, such as another seed of one of its methods."""
Rescore = Callable[[StageFolder, EvalItem], str | None]
"""Updates an evaluation without the stage's weights. Returns what it did, or None if it cannot."""

_OUTDATED = "the experiment changed after it ran; include it to bring it up to date"


class FolderUpdate:
    """The changes that a run folder needs in order to hold the current experiment.

    The constructor only compares the stored runs with the plans. Nothing is written before `apply`.

    Args:
        folder: The run folder, which the caller has locked.
        manifest: Describes the experiment as it is now. `apply` fills in its `runs`.
        asked: The runs that the experiment plans. `apply` marks as done each run whose work is all
            stored.
        replan: Returns the current plan of any other stored run, or None if it has none.
        unscorable: The kind and task of each evaluation whose rows are gone. The plans lack these
            evaluations, so their stored results are added to the plans.
    """

    def __init__(
        self,
        folder: RunFolder,
        manifest: Manifest,
        asked: list[RunInfo],
        replan: Replan,
        unscorable: Collection[tuple[str, str]] = (),
    ) -> None:
        self._unscorable = unscorable
        self.folder = folder
        self.asked = asked
        self._now = manifest
        self._before = folder.manifest() or manifest.model_copy(update={"runs": folder.run_ids()})
        self.stored = {info.id: info for info in map(folder.run_info, self._before.runs) if info}

        self._plans = {plan.id: plan for plan in asked}
        self._unplanned: dict[str, RunInfo] = {}
        for run_id, info in self.stored.items():
            if run_id in self._plans:
                continue
            plan = replan(info)
            if plan:
                self._plans[run_id] = plan
            else:
                self._unplanned[run_id] = info

        self._renamed: dict[str, RunInfo] = {}
        for plan in self._plans.values():
            old = find_renamed_run(plan, self._unplanned.values())
            if old and plan.id not in self.stored:
                self._renamed[plan.id] = old

        self._finder = ConflictFinder(folder, self._before, manifest, self._plans.values())
        self.conflicts: dict[str, Conflict] = {}
        for run_id, info in self.stored.items():
            conflict = self._finder.conflict(info, self._plans.get(run_id))
            if conflict:
                self.conflicts[run_id] = conflict

    @property
    def drops_text(self) -> bool:
        """Whether `store_text` was true for the stored work, and is false now."""
        return self._before.store_text and not self._now.store_text

    def stages_to_train(self, plan: RunInfo) -> list[PlannedStage]:
        """Return the stages of the run `plan` that will still need training after `apply`."""
        earlier = self.stored.get(plan.id) or self._renamed.get(plan.id)
        if not earlier:
            return plan.stages
        plan = self._plans.get(plan.id, plan)
        stages = self.folder.stages(plan.model_copy(update={"id": earlier.id}))
        conflict = self.conflicts.get(earlier.id)
        kept = stages[: conflict.stage] if conflict else stages
        trained = _usable_training(kept)
        return [stage.plan for stage in stages[1:] if stage not in trained]

    def claim_files(self) -> None:
        """Raise `InputError` if the experiment would overwrite a file that is the user's."""
        folder = self.folder
        paths = [folder.manifest_file, folder.experiment_file, *folder.report_files]
        paths += folder.inputs_files(self._now)
        for plan in self._plans.values():
            paths += folder.run_files(plan)
        ownership.claim(folder, paths)

    def refuse_losses(self) -> None:
        """Raise `InputError` if stored work, or stored text, would be discarded."""
        if self.conflicts:
            reasons = list(dict.fromkeys(conflict.reason for conflict in self.conflicts.values()))
            raise InputError(
                f"{self.folder.path} holds work that was done differently: "
                f"{'; '.join(reasons[:4])}. Use another --out, or use {{option}} to replace the "
                f"work that differs.{self._describe_dropped_tasks()}",
                option="--overwrite",
            )
        if self.drops_text:
            raise InputError(
                f"{self.folder.path}: its records may hold text, and `store_text` is now false. To "
                "remove the text, use {option}. The weights and the scores are kept.",
                option="--overwrite",
            )

    def refuse_discarding(self, starts: Iterable[Path]) -> None:
        """Raise `InputError` if `apply` would delete a stage that a `start_from` points to.

        Args:
            starts: The `start_from` of each method that has one.
        """
        needed = {path.resolve() for path in starts}
        for run_id, conflict in self.conflicts.items():
            for stage in self.folder.stages(self.stored[run_id])[conflict.stage :]:
                if stage.path.resolve() in needed:
                    raise InputError(
                        f"`start_from`: {stage.path} would be replaced by the run that starts "
                        "from it. Use another --out, or give the method another `name`."
                    )

    def _describe_dropped_tasks(self) -> str:
        """Return a warning that names the trained tasks that the experiment no longer has.

        The text is empty if there are none.
        """
        asked = {task.name for task in self._now.tasks}
        dropped = [
            task.name for task in self._before.tasks if task.train and task.name not in asked
        ]
        if not dropped:
            return ""
        return (
            f" That deletes all that was learned from {', '.join(dropped)}. To keep it, run "
            f"{self.folder.experiment_file} instead."
        )

    def apply(self, rescore: Rescore, progress: Progress) -> None:
        """Discard the work that conflicts, and write the manifest and the runs' plans.

        Args:
            rescore: Tried before an evaluation is given up because its weights were not kept.
            progress: Receives messages about what is discarded or scored again.
        """
        folder = self.folder
        now = self._now
        rescored = self._finder.changed_evaluations()
        if rescored:
            progress.say(f"How {', '.join(rescored)} is scored changed, so it is scored again.")
        for run_id, (stage, reason) in self.conflicts.items():
            progress.say(f"Discarding {self.stored[run_id].title} from stage {stage}: {reason}.")
            _discard(folder, folder.stages(self.stored[run_id])[stage:])
        for run_id, old in self._renamed.items():
            ownership.copy(folder.run_files(old), folder.run_path(old.id), folder.run_path(run_id))
        for run_id, plan in self._plans.items():
            earlier = self.stored.get(run_id) or self._renamed.get(run_id)
            if earlier:
                self._keep_unscorable_results(plan, earlier)
                _reuse_stored_work(folder, plan, earlier, rescore, progress)
            folder.write_run_info(plan)

        gone = {old.id for old in self._renamed.values()}
        for run_id, info in self._unplanned.items():
            conflict = self.conflicts.get(run_id)
            if conflict and conflict.stage <= 1:
                gone.add(run_id)
            if run_id not in gone:
                scorable = {t.name for t in now.tasks if ("scores", t.name) not in self._unscorable}
                _mark_if_outdated(info, now, rescored, scorable, is_cut=conflict is not None)
                folder.write_run_info(info)
        now.runs = [run_id for run_id in self.stored | self._plans if run_id not in gone]
        unused_rows = set(folder.inputs_files(self._before)) - set(folder.inputs_files(now))
        ownership.delete(folder, unused_rows)
        write_record(folder.manifest_file, now)
        for run_id in gone:
            ownership.delete(folder, folder.run_files(self.stored[run_id]))

    def _keep_unscorable_results(self, plan: RunInfo, earlier: RunInfo) -> None:
        """Add to `plan` the `earlier` run's stored evaluations whose rows are now gone.

        They cannot be measured again. Only stages whose key is unchanged keep them.
        """
        moved = earlier.model_copy(update={"id": plan.id})
        stored = [self.folder.bare(moved), *self.folder.stages(moved)]
        for old, new in zip(stored, [plan.bare, plan.initial, *plan.stages], strict=False):
            if old.plan.key != new.key:
                continue
            for item in old.plan.items:
                if (item.kind, item.name) in self._unscorable and old.holds(item):
                    getattr(new, item.kind)[item.name] = item.key


def find_renamed_run(plan: RunInfo, stored: Iterable[RunInfo]) -> RunInfo | None:
    """Return the run among `stored` that is `plan` under an earlier name, or None.

    Adding values to a sweep renames its methods, so runs are matched by their stage keys: the
    stored run's keys must be the first keys of the plan.
    """
    keys = [stage.key for stage in plan.stages]
    for info in stored:
        if info.stages and [stage.key for stage in info.stages] == keys[: len(info.stages)]:
            return info
    return None


def _reuse_stored_work(
    folder: RunFolder, plan: RunInfo, stored: RunInfo, rescore: Rescore, progress: Progress
) -> None:
    """Fit a `stored` run's files to its new `plan`, and set the plan's status from what is left.

    Stages that the plan lacks are deleted, and stages with unusable training are marked untrained.
    A missing evaluation of a stage without weights goes to `rescore`, or is dropped from the plan.
    """
    stages = folder.stages(plan)
    keys = {stage.plan.key for stage in stages}
    old = folder.stages(stored.model_copy(update={"id": plan.id}))
    _discard(folder, [stage for stage in old if stage.plan.key not in keys])

    trained = _usable_training(stages)
    for stage in stages[1:]:
        if not stage.info():
            continue
        if not stage.steps_file.exists():
            outcome = "has no loss curve" if stage in trained else "is trained again"
            progress.say(f"{stage.steps_file} is lost, so that stage {outcome}.")
        if stage not in trained:
            ownership.delete(folder, [stage.info_file])

    # A stage without weights cannot be scored, so its pending evaluations are dropped.
    for stage in trained:
        if stage.weights_file.exists():
            continue
        outcomes = {}
        for item in stage.plan.items:
            if stage.holds(item):
                continue
            if item.kind == "upcoming":  # which earlier releases did not measure
                stage.plan.drop(item)
                continue
            outcomes[item] = rescore(stage, item)
            if not outcomes[item]:
                stage.plan.drop(item)
        messages = [each or "some of its scores are missing" for each in outcomes.values()]
        for message in dict.fromkeys(messages):
            progress.say(
                f"{plan.title}: the weights of {stage.path.name} were not kept, so {message}."
            )

    plan.trainable_parameters = stored.trainable_parameters
    if stored.status == "diverged" and stored.stages == plan.stages:
        plan.status, plan.problem = stored.status, stored.problem  # it would diverge again
    elif all(stage.is_complete() for stage in (*stages, folder.bare(plan))):
        plan.status = "done"


def _mark_if_outdated(
    info: RunInfo, now: Manifest, rescored: list[str], scorable: set[str], is_cut: bool
) -> None:
    """Drop the stale scores of a stored run that the experiment no longer plans.

    The run is marked unfinished if it lost stages, or was done and now lacks a final evaluation.

    Args:
        info: The stored run, which is changed in place.
        now: The current manifest.
        rescored: The tasks and texts whose scoring changed.
        scorable: The tasks that a finished run must have final scores for.
        is_cut: Whether some of the run's stages were discarded.
    """
    tasks = {task.name for task in now.tasks}
    texts = {text.name for text in now.texts}
    stages = [info.bare, info.initial, *info.stages]
    for stage in stages:
        for item in stage.items:
            if item.name in rescored or item.name not in (tasks if item.task else texts):
                stage.drop(item)
    is_complete = scorable <= stages[-1].scores.keys() and texts == stages[-1].perplexity.keys()
    if is_cut or (info.status == "done" and not is_complete):
        info.status, info.problem = "unfinished", _OUTDATED


def _usable_training(stages: list[StageFolder]) -> list[StageFolder]:
    """Return the stages whose stored training can be kept. `stages` starts with stage 0.

    A stage that lost its loss curve is trained again if the weights before it exist. So is every
    stage after the last saved weights.
    """
    trained = []
    for before, stage in pairwise(stages):
        can_redo = before is stages[0] or before.weights_file.exists()
        if stage.info() and (stage.steps_file.exists() or not can_redo):
            trained.append(stage)
    # A run can only go on from the last weights that were saved.
    while trained and not trained[-1].weights_file.exists():
        trained.pop()
    return trained


def _discard(folder: RunFolder, stages: list[StageFolder]) -> None:
    """Delete the files of the given stages, starting with the last stage."""
    # From the last stage back, so that a kill leaves a shorter run and not one with a gap.
    ownership.delete(folder, [file for stage in reversed(stages) for file in stage.files()])
