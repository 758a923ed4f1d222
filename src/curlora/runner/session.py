"""An experiment from its checked inputs to a folder of records."""

from collections.abc import Callable
from dataclasses import dataclass

from curlora.data.inputs import Inputs
from curlora.data.model_files import ModelFiles
from curlora.engine.loading import quiet_libraries
from curlora.experiment import Experiment
from curlora.progress import Progress
from curlora.records.folder import RunFolder
from curlora.records.lock import locked
from curlora.records.types import Finding, RunInfo
from curlora.runner.execution import execute_runs
from curlora.runner.keys import Planner
from curlora.runner.manifest import describe, write_inputs
from curlora.runner.reconcile import reconcile
from curlora.runner.workbench import Workbench


@dataclass(frozen=True)
class Session:
    experiment: Experiment
    files: ModelFiles
    inputs: Inputs
    findings: list[Finding]
    folder: RunFolder
    progress: Progress

    def run(self, device: str, overwrite: bool, publish: Callable[[RunInfo | None], None]) -> None:
        """`publish` is called at the start and with each run that ends, to update the results."""
        experiment, folder = self.experiment, self.folder
        with quiet_libraries():
            bench = Workbench(self.files, self.inputs, device)
            bench.validate(experiment.methods)
            if not bench.model.packs:
                self.progress.say(
                    f"Batches are padded, which is slower: packing is not proven for "
                    f"{self.files.config.get('model_type')} models."
                )
            manifest = describe(experiment, bench, folder, self.findings)
            assert manifest.model
            planner = Planner(manifest.model, self.inputs, bench.windows)
            runs = [(run, planner.plan(run)) for run in experiment.runs]
            with locked(folder.path):
                reconcile(folder, manifest, [info for _, info in runs], overwrite, self.progress)
                write_inputs(experiment, bench, folder)
                publish(None)
                for info in filter(None, map(folder.run_info, manifest.runs)):
                    bench.evaluations |= folder.stages(info)[0].stored_evaluations()
                pending = [(run, info) for run, info in runs if info.status == "unfinished"]
                if len(pending) < len(runs):
                    self.progress.say(
                        f"{len(runs) - len(pending)} of {len(runs)} runs had already ended."
                    )
                execute_runs(bench, pending, folder, experiment.file, self.progress, publish)
