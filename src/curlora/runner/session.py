"""An experiment from its checked inputs to a folder of records."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from curlora.config import Experiment, Run
from curlora.data.examples import AbsentSplit
from curlora.data.inputs import Inputs
from curlora.data.model_files import ModelFiles
from curlora.errors import InputError
from curlora.model.loading import quiet_libraries
from curlora.progress import Progress
from curlora.runner.execution import Executor, PendingRuns
from curlora.runner.keys import Planner
from curlora.runner.manifest import describe, write_inputs
from curlora.runner.resources import RunResources
from curlora.store.files import locked
from curlora.store.folder import RunFolder
from curlora.store.reconcile import Reconciler, Replan
from curlora.store.types import Finding, RunInfo


@dataclass(frozen=True)
class Session:
    experiment: Experiment
    files: ModelFiles
    inputs: Inputs
    findings: list[Finding]
    folder: RunFolder
    progress: Progress

    @contextmanager
    def running(self, executor: Executor, overwrite: bool) -> Iterator[Iterator[RunInfo]]:
        """Hold the folder, and give an iterator that carries the runs out and yields each."""
        with quiet_libraries():
            bench = self.workbench(executor)
            planner = Planner(bench)
            runs = [(run, planner.plan(run)) for run in self.experiment.runs]
            plans = [info for _, info in runs]
            self._refuse_absent_rows(plans)
            with self.holding(bench, executor, plans, overwrite, partial(self._replan, planner)):
                pending = [(run, info) for run, info in runs if info.status == "unfinished"]
                if ended := len(runs) - len(pending):
                    self.progress.say(f"{ended} of {len(runs)} runs had already ended.")
                settings = self.experiment.file
                yield executor.execute(
                    PendingRuns(bench, pending, self.folder, settings, self.progress)
                )

    def workbench(self, executor: Executor) -> RunResources:
        settings = self.files.settings
        settings = settings.model_copy(update={"dtype": executor.dtype(settings.dtype)})
        files = replace(self.files, settings=settings)
        bench = RunResources(files, self.inputs, executor.device)
        for notice in bench.validate(self.experiment.methods):
            self.progress.say(notice)
        if not bench.model.packs:
            self.progress.say(
                "Batches are padded, which is slower: packing is not proven for "
                f"{files.config.get('model_type')} models."
            )
        return bench

    @contextmanager
    def holding(
        self,
        bench: RunResources,
        executor: Executor,
        plans: list[RunInfo],
        overwrite: bool,
        replan: Replan = lambda _: None,
    ) -> Iterator[None]:
        """Lock the folder, and fit the plans into it."""
        folder = self.folder
        manifest = describe(self.experiment, bench, folder, self.findings)
        manifest.environment |= executor.environment()
        with locked(folder.path):
            Reconciler(folder, manifest, overwrite, self.progress).fit(plans, replan)
            write_inputs(self.experiment, bench, folder)
            for info in folder.run_infos(manifest):
                bench.evaluations |= folder.stages(info)[0].stored_evaluations()
            yield

    def _replan(self, planner: Planner, stored: RunInfo) -> RunInfo | None:
        """Runs of one name are pooled, so other seeds of a method must have its settings too."""
        orders = self.experiment.orders
        for method in self.experiment.methods:
            if method.name == stored.method:
                tasks = orders[stored.order] if stored.order < len(orders) else stored.tasks
                if set(tasks) == set(orders[0]):
                    run = Run(method, stored.seed, stored.order, tuple(tasks), stored.position)
                    return planner.plan(run)
        return None

    def _refuse_absent_rows(self, plans: list[RunInfo]) -> None:
        tasks = self.inputs.tasks
        absent = {name for name, data in tasks.items() if isinstance(data.train, AbsentSplit)}
        if not absent:
            return
        stored = self.folder.run_infos(self.folder.require_manifest())
        trained = {s.plan.key for info in stored for s in self.folder.stages(info) if s.info()}
        for info in plans:
            for stage in info.stages:
                for name in absent.intersection(stage.tasks):
                    if stage.key not in trained:
                        raise InputError(
                            f"{name}: its training file is gone, and {info.title} has yet to train "
                            "on it as asked. Put the file back, or leave that run out."
                        )
