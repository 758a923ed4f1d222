"""Take an experiment from its checked inputs to a folder of records."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from curlora.config import Experiment, Run
from curlora.data.examples import AbsentSplit
from curlora.data.inputs import Inputs
from curlora.data.model_files import ModelFiles
from curlora.errors import InputError
from curlora.model.loading import quiet_libraries
from curlora.model.tensors import DivergedError
from curlora.progress import Progress
from curlora.runner.execution import Executor, PendingRuns
from curlora.runner.external import External
from curlora.runner.manifest import build_manifest, write_inputs
from curlora.runner.protocol import plan_run, run_protocol
from curlora.runner.resources import RunResources
from curlora.store.files import locked
from curlora.store.folder import RunFolder
from curlora.store.reconcile import reconcile_folder
from curlora.store.types import Finding, RunInfo
from curlora.store.writer import RunWriter


@dataclass(frozen=True)
class Session:
    """An experiment whose data is read and whose model is found, but not yet loaded."""

    experiment: Experiment
    files: ModelFiles
    inputs: Inputs
    findings: list[Finding]
    folder: RunFolder
    progress: Progress

    @contextmanager
    def train(self, executor: Executor, overwrite: bool) -> Iterator[Iterator[RunInfo]]:
        """Plan the experiment's runs, and hold the folder's lock inside the context.

        Args:
            executor: Where the runs are carried out.
            overwrite: Replace work in the folder that was done differently.
        Yields:
            An iterator that carries out the unfinished runs, and yields each as it ends.
        """
        with quiet_libraries():
            resources = self._resources(executor)
            runs = [(run, plan_run(run, resources)) for run in self.experiment.runs]
            plans = [info for _, info in runs]
            self._refuse_absent_rows(plans)
            with self._open_folder(resources, executor, plans, overwrite):
                left = [(run, info) for run, info in runs if info.status == "unfinished"]
                if ended := len(runs) - len(left):
                    self.progress.say(f"{ended} of {len(runs)} runs had already ended.")
                settings = self.experiment.file
                yield executor.execute(
                    PendingRuns(resources, left, self.folder, settings, self.progress)
                )

    @contextmanager
    def evaluate(self, checkpoints: Sequence[str], device: str, overwrite: bool) -> Iterator[None]:
        """Score checkpoints that were trained elsewhere, then hold the lock inside the context.

        Args:
            checkpoints: Folders or Hub ids, in the order of training.
            device: The value of `--device`.
            overwrite: Replace work in the folder that was done differently.
        """
        executor, [method] = Executor(device), self.experiment.methods
        with quiet_libraries():
            resources = self._resources(executor)
            weights = External(resources, checkpoints)
            plan, evaluator = weights.plan(method), resources.evaluator(method, self.progress)
            with self._open_folder(resources, executor, [plan], overwrite):
                store_text = self.experiment.file.store_text
                writer = RunWriter(self.folder, plan, store_text, shared=resources.evaluations)
                try:
                    with weights:
                        list(run_protocol(plan, weights, evaluator, writer))
                    plan.status = "done"
                except DivergedError as error:
                    plan.status, plan.problem = "diverged", str(error)
                self.folder.write_run_info(plan)
                yield

    def _resources(self, executor: Executor) -> RunResources:
        """Load the model, and check the tasks and methods against it."""
        settings = self.files.settings
        settings = settings.model_copy(update={"dtype": executor.dtype(settings.dtype)})
        files = replace(self.files, settings=settings)
        resources = RunResources(files, self.inputs, executor.device)
        for notice in resources.validate(self.experiment.methods):
            self.progress.say(notice)
        if not resources.model.packs:
            self.progress.say(
                "Batches are padded, which is slower: packing is not proven for "
                f"{files.config.get('model_type')} models."
            )
        return resources

    @contextmanager
    def _open_folder(
        self, resources: RunResources, executor: Executor, plans: list[RunInfo], overwrite: bool
    ) -> Iterator[None]:
        """Lock the folder, and fit the plans into it."""
        folder, replan = self.folder, partial(self._replan, resources)
        manifest = build_manifest(self.experiment, resources, folder, self.findings)
        manifest.environment |= executor.environment()
        with locked(folder.path):
            reconcile_folder(folder, manifest, plans, replan, overwrite, self.progress)
            write_inputs(self.experiment, resources, folder)
            for info in folder.run_infos(manifest):
                initial = folder.stages(info)[0]
                for item in filter(initial.holds, info.initial.items):
                    resources.evaluations[item.key] = initial.evaluation_file(item)
            yield

    def _replan(self, resources: RunResources, stored: RunInfo) -> RunInfo | None:
        """Plan a stored run of a method, since its seeds are pooled and must share its settings."""
        orders = self.experiment.orders
        for method in self.experiment.methods:
            if method.name == stored.method and orders:
                tasks = orders[stored.order] if stored.order < len(orders) else stored.tasks
                if set(tasks) == set(orders[0]):
                    run = Run(method, stored.seed, stored.order, tuple(tasks), stored.position)
                    return plan_run(run, resources)
        return None

    def _refuse_absent_rows(self, plans: list[RunInfo]) -> None:
        """Raise if a stage has yet to train on a task whose training file is gone."""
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
