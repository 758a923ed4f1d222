"""Select the runs and the stage that `curlora gate` judges, and its baseline."""

from dataclasses import dataclass, replace
from os import PathLike, fspath

from curlora.errors import InputError
from curlora.stats.paired import Measure, Runs, Trajectory
from curlora.store.folder import RunFolder
from curlora.store.manifest import Manifest
from curlora.store.selecting import select_runs, stage_number


@dataclass(frozen=True)
class StageRuns:
    """One method's runs at one stage: the candidate or the baseline.

    Args:
        folder: The runs' folder.
        manifest: Its manifest.
        runs: The runs, over all the seeds and task orders that are judged.
        stage: A stage's number, or the task that it trained; None for the last stage.
        is_one_seed: Whether the user chose one seed, in which case a shard is enough.
    """

    folder: RunFolder
    manifest: Manifest
    runs: Runs
    stage: str | int | None = None
    is_one_seed: bool = False

    @classmethod
    def read(
        cls,
        folder: RunFolder,
        method: str | None,
        seed: int | None = None,
        order: int | None = None,
        stage: str | int | None = None,
    ) -> "StageRuns":
        """Read from a folder the runs that the options of `gate` select.

        Args:
            folder: The run folder.
            method: The value of `--method`, if it was given.
            seed: Keep only the runs with this seed.
            order: Keep only the runs with this task order.
            stage: The stage to judge, by number or by the task that it trained; None for the last.
        """
        manifest = folder.require_manifest()
        infos = select_runs(folder.run_infos(manifest), method, seed, order)
        runs = [Trajectory(manifest, folder.read_run(info)) for info in infos]
        return cls(folder, manifest, runs, stage, is_one_seed=seed is not None)

    def baseline(self, against: str | int | PathLike[str]) -> "StageRuns":
        """Return the baseline that `--against` names: another folder's runs, or another stage.

        In another folder, the method with the same name is used if there is one. Raise `InputError`
        if `against` is neither a run folder nor a stage of these runs.
        """
        info = self.runs[0].info
        name = str(against) if isinstance(against, int) else fspath(against)
        other = RunFolder.open(name)
        if not isinstance(against, int) and other.has_manifest:
            methods = {each.method for each in other.run_infos(other.require_manifest())}
            return StageRuns.read(other, info.method if info.method in methods else None)
        try:
            stage_number(info, name)
        except InputError:
            raise InputError(
                f'--against: "{name}" is neither a run folder nor a stage. A stage is a number '
                f"from 0 to {len(info.stages)}, or the name of the task that it trained."
            ) from None
        return replace(self, stage=name)

    def stage_of(self, run: Trajectory) -> int:
        """Return the number of the selected stage in `run`."""
        return stage_number(run.info, self.stage)

    def is_between_tasks(self) -> bool:
        """Return whether, in any run, the selected stage is after stage 0 and before the last."""
        return any(0 < self.stage_of(run) < len(run.info.stages) for run in self.runs)

    def score(self, task: str) -> Measure:
        """Return a function that gives a run's score on `task` at the selected stage."""
        return lambda run: run.score(task, self.stage_of(run))

    def log_perplexity(self, text: str) -> Measure:
        """Return a function that gives a run's log-perplexity on `text` at the selected stage."""
        return lambda run: run.log_perplexity(text, self.stage_of(run))
