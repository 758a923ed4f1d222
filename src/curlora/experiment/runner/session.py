"""Take an experiment from its checked inputs to a folder with its manifest and its runs."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from curlora.checkpoints.finding import find_checkpoints
from curlora.checkpoints.trainer_folders import out_of_order_warnings
from curlora.config import Experiment, Run
from curlora.config.saving import as_yaml, holds_same_settings
from curlora.config.schema import MIXED
from curlora.data.inputs import Inputs
from curlora.data.model_files import ModelFiles
from curlora.errors import InputError
from curlora.experiment.runner.dropping_text import drop_text
from curlora.experiment.runner.execution import Executor, PendingRuns
from curlora.experiment.runner.external import External
from curlora.experiment.runner.manifest import build_manifest, write_inputs
from curlora.experiment.runner.missing_rows import refuse_missing_rows
from curlora.experiment.runner.new_classes import replaced_classes
from curlora.experiment.runner.protocol import plan_run, run_protocol
from curlora.experiment.runner.resources import RunResources
from curlora.findings.wording import make_finding
from curlora.model.hardware import has_fast_bfloat16
from curlora.model.loading import quiet_libraries
from curlora.model.tensors import DivergedError
from curlora.progress import Progress
from curlora.runtime import in_first_process, runtime
from curlora.store.files import write_atomically
from curlora.store.finding_records import Finding
from curlora.store.folder import RunFolder
from curlora.store.manifest import Manifest, SavedModel
from curlora.store.migrations import rescore_stored_answers, stored_identities, with_stored_layers
from curlora.store.ownership import locked
from curlora.store.reconcile import FolderUpdate
from curlora.store.run_records import RunInfo
from curlora.store.stored_tasks import amendments_for
from curlora.store.transaction import all_or_nothing
from curlora.store.writer import RunWriter
from curlora.tasks.metrics import score_texts


@dataclass(frozen=True)
class Session:
    """An experiment whose data is read and whose model is found, but not yet loaded."""

    experiment: Experiment
    files: ModelFiles
    inputs: Inputs
    findings: list[Finding]
    folder: RunFolder
    progress: Progress
    saved: Sequence[SavedModel] = field(default=(), kw_only=True)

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
            self._add_findings(replaced_classes(self.inputs, self.folder, executor.device))
            resources = self._load_resources(executor)
            if any(method.plug_ins for method in self.experiment.methods):
                resources.keys.stored_stages = stored_identities(self.folder)
            runs = [(run, plan_run(run, resources)) for run in self.experiment.runs]
            plans = [info for _, info in runs]
            self._suggest_mixed_precision(resources)
            starts = filter(None, map(resources.starting_point, self.experiment.methods))
            self._add_findings(finding for start in starts for finding in start.findings)
            with self._open_folder(resources, executor, plans, overwrite):
                unfinished = [(run, info) for run, info in runs if info.status == "unfinished"]
                unfinished = with_stored_layers(self.folder, unfinished)
                ended = len(runs) - len(unfinished)
                if ended:
                    self.progress.say(f"{ended} of {len(runs)} runs had already ended.")
                settings = self.experiment.file
                yield executor.execute(
                    PendingRuns(resources, unfinished, self.folder, settings, self.progress)
                )

    @contextmanager
    def evaluate(self, checkpoints: Sequence[str], device: str, overwrite: bool) -> Iterator[None]:
        """Score checkpoints that were trained elsewhere, then hold the lock inside the context.

        Args:
            checkpoints: Folders or Hub ids, in the order of training.
            device: The value of `--device`.
            overwrite: Replace work in the folder that was done differently.
        """
        with quiet_libraries():
            resources = self._load_resources(Executor(device))
            self._add_findings(
                make_finding("out-of-order", s) for s in out_of_order_warnings(checkpoints)
            )
            weights = External(resources, find_checkpoints(resources, checkpoints))
            with self._score(resources, weights, overwrite):
                yield

    @contextmanager
    def _score(self, resources: RunResources, weights: External, overwrite: bool) -> Iterator[None]:
        """Evaluate the checkpoints and store the results, then hold the folder's lock in a context.

        Before `overwrite` discards stored work, the new checkpoints are checked to load.
        """
        [method] = self.experiment.methods
        for checkpoint in weights.checkpoints:
            for notice in checkpoint.notices:
                self.progress.say(notice)
            self._add_findings(checkpoint.findings)
        plan = weights.plan(method)
        evaluator = resources.evaluator(method, self.progress)
        if overwrite and runtime().once(partial(self._would_discard_work, resources, plan)):
            with weights:
                weights.try_loading(skip=runtime().once(self._stored_keys))
        with self._open_folder(resources, Executor(str(resources.device)), [plan], overwrite):
            store_text = self.experiment.file.store_text
            writer = RunWriter(self.folder, plan, store_text, shared=resources.evaluations)
            try:
                with weights:
                    list(run_protocol(plan, weights, evaluator, writer))
                plan.status = "done"
            except DivergedError as error:
                plan.status, plan.problem = "diverged", str(error)
            runtime().once(partial(self.folder.write_run_info, plan))
            yield

    def _would_discard_work(self, resources: RunResources, plan: RunInfo) -> bool:
        """Return whether `plan` conflicts with results that the run folder already holds."""
        update = FolderUpdate(self.folder, self._manifest(resources), [plan], lambda _: None)
        return bool(update.conflicts)

    def _stored_keys(self) -> set[str]:
        """Return the keys of the checkpoints that have stored results, and so are known to load."""
        infos = filter(None, map(self.folder.run_info, self.folder.run_ids()))
        stages = (stage for info in infos for stage in self.folder.stages(info))
        return {stage.plan.key for stage in stages if stage.has_evaluations()}

    def _manifest(self, resources: RunResources) -> Manifest:
        """Return this experiment's manifest, including the fingerprints of its local models."""
        manifest = build_manifest(self.experiment, resources, self.folder, self.findings)
        manifest.saved = list(self.saved)
        return manifest

    def _add_findings(self, findings: Iterable[Finding]) -> None:
        """Record each finding that is new, and show its message to the user."""
        for finding in findings:
            if finding not in self.findings:
                self.findings.append(finding)
                self.progress.say(finding.message)

    def _load_resources(self, executor: Executor) -> RunResources:
        """Load the model, check the tasks and methods against it, and return the `RunResources`."""
        settings = self.files.settings
        settings = settings.model_copy(update={"dtype": executor.dtype(settings.dtype)})
        files = replace(self.files, settings=settings)
        resources = RunResources(files, self.inputs, executor.device)
        resources.load_and_announce(self.progress, executor.environment().get("device"))
        trainings = (t for method in self.experiment.methods for t in method.training.values())
        if runtime().world_size > 1 and any(training.dropout for training in trainings):
            self.progress.say(
                "Each process draws its own dropout, so the numbers will differ from one "
                "process's as those of another seed would."
            )
        for notice in resources.validate(self.experiment.methods):
            self.progress.say(notice)
        return resources

    def _suggest_mixed_precision(self, resources: RunResources) -> None:
        """On a new run folder, suggest mixed precision if this CPU has fast bfloat16."""
        settings = self.files.settings
        model = resources.model
        is_default = settings.dtype == "auto" and not settings.quantize
        is_supported = model.device.type == "cpu" and (model.packs or self.files.encoder)
        is_new = not self.folder.has_manifest
        if is_default and is_supported and is_new and has_fast_bfloat16():
            self.progress.say(
                f"This CPU has bfloat16 instructions, so `--set model.dtype={MIXED}` should train "
                "faster, with slightly more rounding."
            )

    @contextmanager
    def _open_folder(
        self, resources: RunResources, executor: Executor, plans: list[RunInfo], overwrite: bool
    ) -> Iterator[None]:
        """Lock the run folder inside the context, and reconcile `plans` with its stored work.

        The plans are updated in place in every process. Raises `InputError` if the processes
        planned different work.
        """
        keys = [[stage.model_dump() for stage in (plan.initial, *plan.stages)] for plan in plans]
        if any(theirs != keys for theirs in runtime().gather(lambda: keys)):
            raise InputError(
                "The processes have different data, models or settings. Give every machine the "
                "same files and the same command."
            )
        with ExitStack() as lock:
            fitted = self._reconcile_folder(lock, resources, executor, plans, overwrite)
            for plan, agreed in zip(plans, fitted, strict=True):
                vars(plan).update(vars(agreed))  # the first process changed only its own
            yield

    @in_first_process
    def _reconcile_folder(
        self,
        lock: ExitStack,
        resources: RunResources,
        executor: Executor,
        plans: list[RunInfo],
        overwrite: bool,
    ) -> list[RunInfo]:
        """Lock the run folder, update it for `plans`, and return the plans as reconciled.

        This refuses to lose stored work unless `overwrite` is set, writes the manifest, experiment
        file and inputs, and registers the stored stage-0 evaluations for reuse. The folder stays
        locked until `lock` is closed.
        """
        folder = self.folder
        replan = partial(self._replan, resources)
        rescore = partial(rescore_stored_answers, self.inputs, score_texts)
        manifest = self._manifest(resources)
        manifest.environment |= executor.environment()
        lock.enter_context(locked(folder))
        if amendments_for(self.experiment, folder.manifest()) != manifest.amendments:
            raise InputError(f"{folder.path}: was amended just now. Run this command again.")
        update = FolderUpdate(folder, manifest, plans, replan, self.inputs.unscorable)
        update.claim_files()
        refuse_missing_rows(update, self.inputs, self.experiment.file.store_text)
        starts = [method.start_from for method in self.experiment.methods if method.start_from]
        update.refuse_discarding(starts)
        if not overwrite:
            update.refuse_losses()
        if update.drops_text:
            with all_or_nothing(folder.path) as change:
                drop_text(folder, change)
            self.progress.say(f"Removed the stored text from {folder.path}.")
        update.apply(rescore, self.progress)
        text = as_yaml(self.experiment, folder.path, resources.files.commit)
        if not holds_same_settings(folder.experiment_file, text):  # it may have comments
            write_atomically(folder.experiment_file, text)
        write_inputs(self.experiment, resources, folder)
        for info in folder.run_infos(manifest):
            initial = folder.stages(info)[0]
            for item in filter(initial.holds, info.initial.items):
                resources.evaluations.add(item, initial.evaluation_file(item))
        return plans

    def _replan(self, resources: RunResources, stored: RunInfo) -> RunInfo | None:
        """Return the plan that a stored run would have under the current settings.

        A method's seeds are pooled, so its stored runs must share its settings. Returns None if the
        experiment no longer has the run's method or tasks.
        """
        orders = self.experiment.orders
        for method in self.experiment.methods:
            if method.name == stored.method and orders:
                tasks = orders[stored.order] if stored.order < len(orders) else stored.tasks
                if set(tasks) == set(orders[0]):
                    run = Run(method, stored.seed, stored.order, tuple(tasks), stored.position)
                    return plan_run(run, resources)
        return None
