"""Take an experiment from its checked inputs to a folder with its manifest and its runs."""

import os
import platform
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch

from curlora.analysis.wording import make_finding
from curlora.config import Experiment, Run
from curlora.config.saving import as_yaml, task_settings, training_rows_key
from curlora.data.checkpoints import falling_steps
from curlora.data.examples import AbsentSplit, Example, Split, TaskData
from curlora.data.inputs import Inputs
from curlora.data.model_files import ModelFiles
from curlora.errors import InputError
from curlora.evaluation.evaluator import Evaluator
from curlora.hashing import digest
from curlora.model.loading import quiet_libraries
from curlora.model.tensors import DivergedError
from curlora.progress import Progress
from curlora.runner.execution import Executor, PendingRuns
from curlora.runner.external import External, find_checkpoints
from curlora.runner.old_scores import rescore_stored_answers
from curlora.runner.protocol import plan_run, run_protocol
from curlora.runner.resources import RunResources
from curlora.store.files import locked, write_atomically, write_columns
from curlora.store.folder import RunFolder
from curlora.store.reconcile import reconcile_folder
from curlora.store.types import (
    SCORING_VERSION,
    Finding,
    Manifest,
    ModelInfo,
    RunInfo,
    SplitInfo,
    TaskInfo,
    TextInfo,
)
from curlora.store.writer import RunWriter
from curlora.tasks.metrics import metric_name

_PACKAGES = ("curlora-continual-eval", "torch", "transformers", "peft", "tokenizers")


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
            starts = filter(None, map(resources.starting_point, self.experiment.methods))
            self._add_findings(finding for start in starts for finding in start.findings)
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
        with quiet_libraries():
            resources = self._resources(Executor(device))
            self._add_findings(make_finding("out-of-order", s) for s in falling_steps(checkpoints))
            with self._score(
                resources, External(resources, find_checkpoints(resources, checkpoints)), overwrite
            ):
                yield

    @contextmanager
    def _score(self, resources: RunResources, weights: External, overwrite: bool) -> Iterator[None]:
        [method] = self.experiment.methods
        for checkpoint in weights.checkpoints:
            for notice in checkpoint.notices:
                self.progress.say(notice)
            self._add_findings(checkpoint.findings)
        plan, evaluator = weights.plan(method), resources.evaluator(method, self.progress)
        with self._open_folder(resources, Executor(str(resources.device)), [plan], overwrite):
            store_text = self.experiment.file.store_text
            writer = RunWriter(self.folder, plan, store_text, shared=resources.evaluations)
            try:
                with weights:
                    self._measure(weights, evaluator, writer)
                plan.status = "done"
            except DivergedError as error:
                plan.status, plan.problem = "diverged", str(error)
            self.folder.write_run_info(plan)
            yield

    def _measure(self, weights: External, evaluator: Evaluator, writer: RunWriter) -> None:
        list(run_protocol(writer.info, weights, evaluator, writer))

    def _manifest(self, resources: RunResources) -> Manifest:
        return build_manifest(self.experiment, resources, self.folder, self.findings)

    def _add_findings(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            if finding not in self.findings:
                self.findings.append(finding)
                self.progress.say(finding.message)

    def _resources(self, executor: Executor, template: str | None = None) -> RunResources:
        """Load the model, and check the tasks and methods against it."""
        settings = self.files.settings
        settings = settings.model_copy(update={"dtype": executor.dtype(settings.dtype)})
        files = replace(self.files, settings=settings)
        resources = RunResources(files, self.inputs, executor.device, template)
        precision = " and ".join(filter(None, [resources.dtype, settings.quantize]))
        where = (_environment(resources) | executor.environment())["device"]
        self.progress.say(f"Loading {settings.name} on {where}, in {precision}")
        for notice in resources.validate(self.experiment.methods):
            self.progress.say(notice)
        if not (resources.model.packs or files.encoder):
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
        rescore = partial(rescore_stored_answers, self.inputs)
        manifest = self._manifest(resources)
        manifest.environment |= executor.environment()
        with locked(folder.path):
            # What a diff replaces is in the cache, so nothing is lost that the user need hear of.
            told = Progress() if manifest.diff else self.progress
            reconcile_folder(folder, manifest, plans, replan, rescore, overwrite, told)
            if not manifest.diff:
                text = as_yaml(self.experiment, folder.path, resources.files.commit)
                write_atomically(folder.path / "experiment.yaml", text)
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
        stages = [stage for info in stored for stage in self.folder.stages(info)]
        refitted = {i.key for s in stages for i in s.plan.items if i.kind == "refit" and s.holds(i)}
        heads = {tasks[name].task.head_name: name for name in absent}
        trained = {s.plan.key for s in stages if s.info() and s.steps_file.exists()}
        for info in plans:
            for stage in info.stages:
                for task, key in stage.refit.items():
                    if key not in refitted and (gone := heads.get(tasks[task].task.head_name)):
                        raise InputError(
                            f"{gone}: its training file is gone, and `refit_heads` needs it. Put "
                            "the file back, or remove that key."
                        )
                for name in absent.intersection(stage.tasks):
                    if stage.key not in trained:
                        raise InputError(
                            f"{name}: its training file is gone, and {info.title} has yet to train "
                            "on it as asked. Put the file back, or leave that run out."
                        )


def build_manifest(
    experiment: Experiment, resources: RunResources, folder: RunFolder, findings: list[Finding]
) -> Manifest:
    texts = [
        TextInfo(
            name=name,
            digest=text.digest,
            window=cut.window,
            stride=cut.stride,
            scored_tokens=cut.scored_tokens,
        )
        for name, text in resources.inputs.texts.items()
        for cut in [resources.tokenizer.windows(text)]
    ]
    return Manifest(
        name=experiment.document.name,
        note=experiment.file.note,
        published=experiment.file.published,
        select=experiment.file.select,
        store_text=experiment.file.store_text,
        shard=experiment.shard and "{}/{}".format(*experiment.shard),
        model=_model_info(resources, folder.path),
        tasks=[_task_info(data, experiment, resources) for data in resources.inputs.tasks.values()],
        texts=texts,
        findings=findings,
        environment=_environment(resources),
    )


def write_inputs(experiment: Experiment, resources: RunResources, folder: RunFolder) -> None:
    """Write the evaluation rows, unless `store_text` is false."""
    kept = set()
    for name, data in resources.inputs.tasks.items() if experiment.file.store_text else ():
        for role, split in (("eval", data.eval), ("dev", data.dev)):
            if split:
                keys = [field.name for field in fields(Example) if field.name != "where"]
                columns = {key: [getattr(row, key) for row in split.examples] for key in keys}
                write_columns(folder.inputs_file(name, role), columns, split.digest)
                kept.add(folder.inputs_file(name, role))
    for role in ("eval", "dev"):
        for file in set(folder.inputs_file("any", role).parent.glob("*.parquet")) - kept:
            file.unlink()


def _task_info(data: TaskData, experiment: Experiment, resources: RunResources) -> TaskInfo:
    def split_info(split: Split) -> SplitInfo:
        return SplitInfo(rows=len(split), classes=split.counts, digest=split.digest)

    task = data.task
    scoring = digest(
        data.eval.digest, data.dev and data.dev.digest, resources.keys.scoring[task.name]
    )
    return TaskInfo(
        name=data.name,
        format=task.format,
        metric=metric_name(task),
        head=task.head_name if task.spec.has_head else None,
        classes=data.classes,
        train=None if task.watch else split_info(data.train),
        dev=split_info(data.dev) if data.dev else None,
        eval=split_info(data.eval),
        settings=task_settings(task),
        scoring_key=resources.keys.current(data.name, scoring),
        scoring_version=SCORING_VERSION,
        train_key=training_rows_key(task, experiment.file.data_seed, experiment.file.dev),
    )


def _model_info(resources: RunResources, folder: Path) -> ModelInfo:
    files = resources.files
    return ModelInfo(
        name=files.settings.name,
        revision=resources.identity.revision,
        dtype=resources.dtype,
        folder=files.folder and os.path.relpath(files.folder, folder),
        settings=files.settings.model_dump(exclude_defaults=True, exclude={"name"}),
    )


def _environment(resources: RunResources) -> dict[str, str]:
    is_cuda = resources.device.type == "cuda"
    return {
        **{package: version(package) for package in _PACKAGES},
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "device": torch.cuda.get_device_name(resources.device)
        if is_cuda
        else resources.device.type,
        "threads": str(torch.get_num_threads()),
    }
