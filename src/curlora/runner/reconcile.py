"""Fit an experiment into a folder that may hold earlier work, without ever mixing the two."""

import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from curlora.errors import InputError
from curlora.progress import Progress
from curlora.records.atomic import storing
from curlora.records.folder import RunFolder, StageFolder, write_json
from curlora.records.types import Manifest, RunInfo
from curlora.runner.conflicts import Comparison, Conflict

Replan = Callable[[RunInfo], RunInfo | None]
"""What the experiment would plan for a stored run that it does not ask for, as of another seed."""

_OUTDATED = "the experiment changed after it ran; include it to bring it up to date"


@dataclass(frozen=True)
class Reconciler:
    folder: RunFolder
    manifest: Manifest
    overwrite: bool
    progress: Progress

    def fit(self, asked: list[RunInfo], replan: Replan) -> None:
        """Write the manifest and the plans. A plan whose work is all there is marked as ended."""
        folder, manifest = self.folder, self.manifest
        before = folder.manifest() or manifest
        stored = {info.id: info for info in map(folder.run_info, before.runs) if info}
        plans = {plan.id: plan for plan in asked}
        plans |= {i: plan for i in stored if i not in plans and (plan := replan(stored[i]))}
        others = {i: info for i, info in stored.items() if i not in plans}
        renamed = {i: twin for i in plans if i not in stored and (twin := _twin(plans[i], others))}

        comparison = Comparison(folder, before, manifest, plans.values())
        conflicts = {i: comparison.conflict(info, plans.get(i)) for i, info in stored.items()}
        self._refuse(conflict.reason for conflict in conflicts.values() if conflict)
        changed = comparison.changed_evaluations()
        if changed:
            self.progress.say(f"How {', '.join(changed)} is scored changed, so it is scored again.")

        with storing(folder.path):
            for run_id, conflict in conflicts.items():
                if conflict:
                    self._discard(stored[run_id], conflict)
            for run_id, twin in renamed.items():
                shutil.copytree(
                    folder.run_path(twin.id), folder.run_path(run_id), dirs_exist_ok=True
                )
            for run_id, plan in plans.items():
                self._adopt(plan, stored.get(run_id) or renamed.get(run_id))
            gone = {twin.id for twin in renamed.values()}
            gone |= {i for i in others if (conflict := conflicts[i]) and conflict.stage <= 1}
            for run_id in others.keys() - gone:
                self._mark_if_outdated(others[run_id], changed, conflicts[run_id] is not None)
            manifest.runs = [i for i in stored | plans if i not in gone]
            write_json(folder.manifest_file, manifest)
            for run_id in gone:
                shutil.rmtree(folder.run_path(run_id))

    def _refuse(self, reasons: Iterable[str]) -> None:
        if (distinct := list(dict.fromkeys(reasons))) and not self.overwrite:
            raise InputError(
                f"{self.folder.path} holds work that was done differently: "
                f"{'; '.join(distinct[:4])}. Use another --out, or add --overwrite to replace the "
                "work that differs."
            )

    def _discard(self, info: RunInfo, conflict: Conflict) -> None:
        self.progress.say(
            f"Discarding {info.title} from stage {conflict.stage}: {conflict.reason}."
        )
        _remove(self.folder.stages(info)[conflict.stage :])

    def _adopt(self, plan: RunInfo, stored: RunInfo | None) -> None:
        """Keep of `stored` what the plan can use."""
        if stored:
            stages = self.folder.stages(plan)
            keys = {stage.plan.key for stage in stages}
            old = self.folder.stages(stored.model_copy(update={"id": plan.id}))
            _remove([stage for stage in old if stage.plan.key not in keys])
            self._do_without_lost_weights(plan, stages)
            plan.trainable_parameters = stored.trainable_parameters
            if stored.status == "diverged" and stored.stages == plan.stages:
                plan.status, plan.problem = stored.status, stored.problem  # and would again
            elif all(stage.is_complete() for stage in stages):
                plan.status = "done"
        self.folder.write_run_info(plan)

    def _do_without_lost_weights(self, plan: RunInfo, stages: list[StageFolder]) -> None:
        """Train again after the last weights that are there. Before them, leave scores out."""
        trained = [stage for stage in stages[1:] if stage.info()]
        while trained and not trained[-1].weights_file.exists():
            trained.pop().info_file.unlink()
        for stage in trained:
            if not (stage.weights_file.exists() or stage.is_evaluated()):
                there = stage.stored_evaluations()
                for keys in (stage.plan.scores, stage.plan.dev, stage.plan.perplexity):
                    for name in [name for name, key in keys.items() if key not in there]:
                        del keys[name]
                self.progress.say(
                    f"{plan.title}: the weights of {stage.path.name} were not kept, so some of its "
                    "scores are missing."
                )

    def _mark_if_outdated(self, info: RunInfo, changed: list[str], is_cut: bool) -> None:
        """A method that the experiment leaves out must not pass for one scored as it asks."""
        tasks = {task.name for task in self.manifest.tasks}
        texts = {text.name for text in self.manifest.texts}
        for stage in (stages := [info.initial, *info.stages]):
            for keys, names in (
                (stage.scores, tasks),
                (stage.dev, tasks),
                (stage.perplexity, texts),
            ):
                for name in keys.keys() - names.difference(changed):
                    del keys[name]
        is_whole = (set(stages[-1].scores), set(stages[-1].perplexity)) == (tasks, texts)
        if is_cut or (info.status == "done" and not is_whole):
            info.status, info.problem = "unfinished", _OUTDATED
        self.folder.write_run_info(info)


def _twin(plan: RunInfo, others: dict[str, RunInfo]) -> RunInfo | None:
    """The same run under an earlier name: adding to a sweep changes what its methods are called."""
    keys = [stage.key for stage in plan.stages]
    for info in others.values():
        if info.stages and [stage.key for stage in info.stages] == keys[: len(info.stages)]:
            return info
    return None


def _remove(stages: list[StageFolder]) -> None:
    for stage in reversed(stages):
        stage.info_file.unlink(missing_ok=True)  # first, so that a kill leaves no half a stage
        if stage.path.exists():
            shutil.rmtree(stage.path)
