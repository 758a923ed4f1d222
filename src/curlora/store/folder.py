"""The layout of a run folder: where each record lies, and how it is read."""

import os
from contextlib import suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from curlora.config import ModelSettings, file_name
from curlora.data.model_files import ModelFiles, find_model
from curlora.errors import InputError
from curlora.names import format_names
from curlora.store import files
from curlora.store.files import read_record, write_record
from curlora.store.manifest import FolderKind, Manifest, Records
from curlora.store.marks import is_marked
from curlora.store.measurements import Drift, EvalItem, Evaluation, Windows
from curlora.store.run_records import PlannedStage, RunInfo, RunRecord, Stage, StageInfo
from curlora.store.transaction import finish_changes

STAGE_INFO = "stage.json"
STAGE_WEIGHTS = "weights.safetensors"


@dataclass(frozen=True)
class StageFolder:
    """One stage's folder, and the plan that says which of its files are current."""

    path: Path
    plan: PlannedStage

    @property
    def info_file(self) -> Path:
        """The path of stage.json, which is written last and so marks the stage as trained."""
        return self.path / STAGE_INFO

    @property
    def weights_file(self) -> Path:
        """The path of the weights that are saved when the stage's training ends."""
        return self.path / STAGE_WEIGHTS

    @property
    def checkpoint_file(self) -> Path:
        """The path of the checkpoint from which interrupted training resumes."""
        return self.path / "checkpoint.safetensors"

    @property
    def steps_file(self) -> Path:
        """The path of the table with each training step's loss and learning rate."""
        return self.path / "steps.parquet"

    def evaluation_file(self, item: EvalItem) -> Path:
        """Return the path of the Parquet file for the result of the evaluation `item`."""
        prefix = "predictions" if item.kind == "scores" else item.kind
        return self.path / f"{prefix}-{file_name(item.name)}.parquet"

    def files(self) -> list[Path]:
        """Return the path of every file that the stage may have, with stage.json first."""
        found = [self.info_file, self.weights_file, self.checkpoint_file, self.steps_file]
        found += map(self.evaluation_file, self.plan.items)
        return found

    def has_evaluations(self) -> bool:
        """Return whether the file of any planned evaluation exists, whatever its key."""
        return any(self.evaluation_file(item).exists() for item in self.plan.items)

    def info(self) -> StageInfo | None:
        """Return the contents of stage.json, or None if it is missing or has another key."""
        info = read_record(self.info_file, StageInfo)
        return info if info and info.key == self.plan.key else None

    def holds(self, item: EvalItem) -> bool:
        """Return whether the result of the evaluation `item` is stored under its key."""
        return files.read_table(self.evaluation_file(item), item.key) is not None

    def steps_taken(self) -> int:
        """Return the number of training steps recorded for this stage, or 0 if there are none."""
        return len(files.read_table(self.steps_file, self.plan.key) or ())

    def is_complete(self) -> bool:
        """Return whether all evaluations, and any planned training, are stored."""
        is_trained = not self.plan.tasks or self.info() is not None
        return is_trained and all(map(self.holds, self.plan.items))

    def evaluation(self) -> Evaluation:
        """Read and return the results of those planned evaluations that are stored."""
        found = Evaluation()
        for item in self.plan.items:
            table = files.read_table(self.evaluation_file(item), item.key)
            if table and item.task:
                found.of_kind(item)[item.task] = files.as_predictions(table)
            elif table and item.kind == "drift":
                found.drift[item.name] = files.as_windows(table, Drift)
            elif table:
                found.windows[item.name] = files.as_windows(table, Windows)
        return found

    def read(self) -> Stage:
        """Read and return the stage's evaluations, training record and loss curve."""
        steps = files.read_table(self.steps_file, self.plan.key)
        return Stage(
            **vars(self.evaluation()),
            tasks=self.plan.tasks,
            title=self.plan.title,
            info=self.info(),
            steps=files.as_arrays(steps) if steps else {},
        )


@dataclass(frozen=True)
class RunFolder:
    """The folder that an experiment writes. docs/run-folder.md describes its format."""

    path: Path

    @classmethod
    def open(cls, path: str | PathLike[str]) -> "RunFolder":
        """Return the run folder at `path`.

        For a folder that `curlora score --out` wrote, this is the subfolder with the records.
        """
        folder = cls(Path(path).expanduser())
        is_scored = not folder.has_manifest and folder.imported.has_manifest
        return folder.imported if is_scored else folder

    @classmethod
    def around(cls, stage: Path) -> "RunFolder | None":
        """Return the run folder that contains the `stage` folder, or None if there is none."""
        folder = cls(stage.resolve().parent.parent.parent)
        return folder if folder.has_manifest else None

    @property
    def imported(self) -> "RunFolder":
        """The subfolder in which `curlora score` stores imported predictions."""
        return RunFolder(self.path / "scored-rows")

    @property
    def manifest_file(self) -> Path:
        """The path of manifest.json, which records what the folder's runs have in common."""
        return self.path / "manifest.json"

    @property
    def experiment_file(self) -> Path:
        """The path of experiment.yaml, the saved copy of the experiment."""
        return self.path / "experiment.yaml"

    @property
    def report_files(self) -> tuple[Path, Path]:
        """The paths of results.json and report.html."""
        return self.path / "results.json", self.path / "report.html"

    @property
    def last_command_file(self) -> Path:
        """The path of the marker that exists while a command runs, and stays if that fails."""
        return self.path / "curlora-last-command.txt"

    @property
    def has_manifest(self) -> bool:
        """Whether the folder has a manifest.json that curlora wrote, even a damaged one."""
        file = self.manifest_file
        return is_marked(file) or (file.exists() and bool(self.run_ids()))

    @property
    def kind(self) -> FolderKind | None:
        """Which command wrote the folder, or None if it has no readable manifest."""
        with suppress(InputError):
            manifest = self.manifest()
            if manifest:
                return manifest.kind
        return None

    def run_path(self, run_id: str) -> Path:
        """Return the path of the subfolder of the run `run_id`."""
        return self.path / "runs" / run_id

    def run_file(self, run_id: str) -> Path:
        """Return the path of the run.json of the run `run_id`."""
        return self.run_path(run_id) / "run.json"

    def error_file(self, run_id: str) -> Path:
        """Return the path of the file with the traceback of the run `run_id`, if that run fails."""
        return self.run_path(run_id) / "error.txt"

    def run_files(self, info: RunInfo) -> list[Path]:
        """Return the path of every file that the run `info` may have, with run.json last."""
        stages = [*reversed(self.stages(info)), self.bare(info)]
        found = [file for stage in stages for file in stage.files()]
        return [*found, self.error_file(info.id), self.run_file(info.id)]

    def inputs_files(self, manifest: Manifest) -> list[Path]:
        """Return the paths that may hold the rows, or row hashes, of the tasks in `manifest`."""
        roles = ("eval", "dev", "train-hashes", "eval-hashes", "dev-hashes")
        return [self.inputs_file(task.name, role) for task in manifest.tasks for role in roles]

    def relative_path(self, path: Path) -> str:
        """Return `path` relative to this folder, or absolute if on another Windows drive."""
        try:
            return Path(os.path.relpath(path.resolve(), self.path.resolve())).as_posix()
        except ValueError:  # on another Windows drive
            return path.resolve().as_posix()

    def recorded_files(self) -> list[Path]:
        """Return every path that the stored manifest and plans name, with the manifest last."""
        manifest = self.manifest()
        if not manifest:
            return []
        infos = filter(None, map(self.run_info, manifest.runs))
        found = [file for info in infos for file in self.run_files(info)]
        return [*self.report_files, *self.inputs_files(manifest), *found, self.manifest_file]

    def inputs_file(self, task: str, role: str = "eval") -> Path:
        """Return the path of a `task`'s stored rows. `role` is eval, dev or SPLIT-hashes."""
        return self.path / "inputs" / role / f"{file_name(task)}.parquet"

    def manifest(self) -> Manifest | None:
        """Read the manifest, or return None if there is none. Raise `InputError` if damaged."""
        finish_changes(self.path)
        return read_record(self.manifest_file, Manifest) if self.has_manifest else None

    def run_ids(self) -> list[str]:
        """Return the ids of the runs that have a run.json, even if no manifest lists them."""
        records = filter(is_marked, self.path.glob("runs/*/run.json"))
        return sorted(file.parent.name for file in records)

    def run_info(self, run_id: str) -> RunInfo | None:
        """Read the run.json of the run `run_id`, or return None if it is missing."""
        return read_record(self.run_file(run_id), RunInfo)

    def run_infos(self, manifest: Manifest) -> list[RunInfo]:
        """Read the run.json of each run in `manifest`. Raise `InputError` if one is missing."""
        infos = {run_id: self.run_info(run_id) for run_id in manifest.runs}
        missing = [run_id for run_id, info in infos.items() if info is None]
        if missing:
            raise InputError(f"{self.run_file(missing[0])}: is missing. Run the experiment again.")
        return [info for info in infos.values() if info]

    def write_run_info(self, info: RunInfo) -> None:
        """Write `info` to its run's run.json."""
        write_record(self.run_file(info.id), info)

    def stages(self, info: RunInfo) -> list[StageFolder]:
        """Return the stage folders of the run `info`, from stage 0, the untrained model."""
        return [
            StageFolder(self.run_path(info.id) / f"stage-{number}", plan)
            for number, plan in enumerate([info.initial, *info.stages])
        ]

    def bare(self, info: RunInfo) -> StageFolder:
        """Return the folder for the run's results on the base model without `start_from`."""
        return StageFolder(self.run_path(info.id) / "bare", info.bare)

    def read_run(self, info: RunInfo) -> RunRecord:
        """Read and return all stored results of the run `info`.

        A finished run that has lost an evaluation file is returned as unfinished, so that no figure
        is computed from incomplete results.
        """
        stages = self.stages(info)
        initial, *trained = stages
        record = RunRecord(info, initial.evaluation(), [stage.read() for stage in trained])
        record.bare = self.bare(info).evaluation()
        lost = []
        for stage, found in zip(stages, [record.initial, *record.stages], strict=True):
            lost += [stage.evaluation_file(item) for item in stage.plan.items if item not in found]
        if lost and info.status == "done":
            names = format_names([file.relative_to(self.path).as_posix() for file in lost])
            problem = f"the folder has lost {names}"
            record.info = info.model_copy(update={"status": "unfinished", "problem": problem})
        return record

    def require_manifest(self) -> Manifest:
        """Return the manifest, or raise an `InputError` that explains why there is none."""
        manifest = self.manifest()
        if manifest:
            return manifest
        if is_marked(self.path / "results.json") and not self.run_ids():
            raise InputError(
                f"{self.path}: has a report, but not the records behind it. Give the run folder, "
                "or run `curlora score --out` again."
            )
        if self.run_ids():
            raise InputError(f"{self.manifest_file}: is missing. Run the experiment again.")
        raise InputError(
            f"{self.path}: is not a run folder (it has no manifest.json of curlora's). Give the "
            "folder that `curlora run` wrote."
        )

    def find_model(self, given: str | None = None, dtype: str | None = None) -> ModelFiles:
        """Locate the files of the base model that the folder's runs used.

        Args:
            given: The model's folder or Hub id, from `--model`. By default the recorded one.
            dtype: A dtype in place of the recorded one.
        """
        base = self.require_manifest().model
        assert base
        name = given or base.name
        revision = None
        if base.folder is None:
            revision = None if given and Path(name).is_dir() else base.revision
        elif not given:
            places = (self.path / base.folder, Path(name).expanduser())
            found = [place for place in places if place.is_dir()]
            if not found:
                raise InputError(
                    f"model {name}: is no longer there. Give its folder with {{option}}.",
                    option="--model",
                )
            name = str(found[0].absolute())
        settings = base.settings | {"name": name, "revision": revision}
        if dtype:
            settings["dtype"] = dtype
        # A folder may come from anyone, so only a model that the user names runs its own code.
        if not given:
            settings["trust_remote_code"] = False
        settings.pop("gradient_checkpointing", None)
        return find_model(ModelSettings.model_validate(settings), Path(), refresh=False)

    def read(self) -> Records:
        """Read the manifest, every run and the evaluation rows' texts."""
        manifest = self.require_manifest()
        runs = [self.read_run(info) for info in self.run_infos(manifest)]
        inputs = {}
        for task in manifest.tasks:
            table = files.read_table(self.inputs_file(task.name), task.eval.digest)
            if table:
                columns = table.to_pydict()
                texts = ("\n".join(parts) for parts in columns["texts"])
                inputs[task.name] = dict(zip(columns["id"], texts, strict=True))
        return Records(manifest.as_amended(), runs, inputs, self.last_error())

    def last_error(self) -> str | None:
        """Return the error of the last command that wrote here, if that failed."""
        with suppress(OSError):
            text = self.last_command_file.read_text(encoding="utf-8", errors="replace")
            return " ".join(text.split()) or None
        return None
