"""The run folder: where each record lies, and how it is read back."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

from curlora.config import file_name
from curlora.errors import InputError
from curlora.store import files
from curlora.store.files import write_atomically
from curlora.store.types import (
    FORMAT,
    Evaluation,
    Manifest,
    PlannedStage,
    Records,
    RunInfo,
    RunRecord,
    Stage,
    StageInfo,
)

Record = TypeVar("Record", bound=BaseModel)


def write_json(path: Path, record: BaseModel) -> None:
    write_atomically(path, record.model_dump_json(indent=1) + "\n")


def read_json(path: Path, kind: type[Record]) -> Record | None:
    if not path.exists():
        return None
    try:
        values = json.loads(path.read_bytes())
        if kind is not Manifest or values["format"] <= FORMAT:
            return kind.model_validate(values)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise files.damaged(path, str(error).partition("\n")[0]) from None
    raise InputError(
        f"{path.parent}: a newer curlora wrote this folder (format {values['format']}; this one "
        f"reads up to {FORMAT}). Upgrade curlora to open it."
    )


@dataclass(frozen=True)
class StageFolder:
    path: Path
    plan: PlannedStage

    @property
    def info_file(self) -> Path:
        """Written last: a stage is trained once this is there."""
        return self.path / "stage.json"

    @property
    def weights_file(self) -> Path:
        return self.path / "weights.safetensors"

    @property
    def checkpoint_file(self) -> Path:
        return self.path / "checkpoint.safetensors"

    @property
    def steps_file(self) -> Path:
        return self.path / "steps.parquet"

    def predictions_file(self, task: str) -> Path:
        return self.path / f"predictions-{file_name(task)}.parquet"

    def dev_file(self, task: str) -> Path:
        return self.path / f"dev-{file_name(task)}.parquet"

    def windows_file(self, text: str) -> Path:
        return self.path / f"perplexity-{file_name(text)}.parquet"

    def info(self) -> StageInfo | None:
        info = read_json(self.info_file, StageInfo)
        return info if info and info.key == self.plan.key else None

    def stored_evaluations(self) -> dict[str, Path]:
        """The file of each planned evaluation that is there, by key."""
        return {
            key: path
            for path, key in self._planned_files()
            if files.read_table(path, key) is not None
        }

    def steps_taken(self) -> int:
        return len(files.read_table(self.steps_file, self.plan.key) or ())

    def is_evaluated(self) -> bool:
        return all(files.read_table(*file) is not None for file in self._planned_files())

    def is_complete(self) -> bool:
        return (not self.plan.tasks or self.info() is not None) and self.is_evaluated()

    def _planned_files(self) -> list[tuple[Path, str]]:
        return [
            *((self.predictions_file(task), key) for task, key in self.plan.scores.items()),
            *((self.dev_file(task), key) for task, key in self.plan.dev.items()),
            *((self.windows_file(text), key) for text, key in self.plan.perplexity.items()),
        ]

    def evaluation(self) -> Evaluation:
        """The evaluations that are stored and current."""
        found = Evaluation()
        for task, key in self.plan.scores.items():
            if table := files.read_table(self.predictions_file(task), key):
                found.predictions[task] = files.as_predictions(table)
        for task, key in self.plan.dev.items():
            if table := files.read_table(self.dev_file(task), key):
                found.dev[task] = files.as_predictions(table)
        for text, key in self.plan.perplexity.items():
            if table := files.read_table(self.windows_file(text), key):
                found.windows[text] = files.as_windows(table)
        return found

    def read(self) -> Stage:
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
    path: Path

    @property
    def manifest_file(self) -> Path:
        return self.path / "manifest.json"

    def run_path(self, run_id: str) -> Path:
        return self.path / "runs" / run_id

    def inputs_file(self, task: str, role: str = "eval") -> Path:
        return self.path / "inputs" / role / f"{file_name(task)}.parquet"

    def manifest(self) -> Manifest | None:
        return read_json(self.manifest_file, Manifest)

    def run_info(self, run_id: str) -> RunInfo | None:
        return read_json(self.run_path(run_id) / "run.json", RunInfo)

    def run_infos(self, manifest: Manifest) -> list[RunInfo]:
        infos = {run_id: self.run_info(run_id) for run_id in manifest.runs}
        for run_id in (run_id for run_id, info in infos.items() if info is None):
            raise files.damaged(self.run_path(run_id), "its run.json is missing")
        return [info for info in infos.values() if info]

    def write_run_info(self, info: RunInfo) -> None:
        write_json(self.run_path(info.id) / "run.json", info)

    def stages(self, info: RunInfo) -> list[StageFolder]:
        """Stage 0, which is the model before training, and then the trained stages."""
        return [
            StageFolder(self.run_path(info.id) / f"stage-{number}", plan)
            for number, plan in enumerate([info.initial, *info.stages])
        ]

    def read_run(self, info: RunInfo) -> RunRecord:
        initial, *trained = self.stages(info)
        return RunRecord(info, initial.evaluation(), [stage.read() for stage in trained])

    def require_manifest(self) -> Manifest:
        if manifest := self.manifest():
            return manifest
        raise InputError(
            f"{self.path}: is not a run folder (it has no manifest.json). Give the folder that "
            "`curlora run` wrote."
        )

    def read(self) -> Records:
        manifest = self.require_manifest()
        runs = [self.read_run(info) for info in self.run_infos(manifest)]
        inputs = {}
        for task in manifest.tasks:
            if table := files.read_table(self.inputs_file(task.name), task.eval.digest):
                columns = table.to_pydict()
                texts = ("\n".join(parts) for parts in columns["texts"])
                inputs[task.name] = dict(zip(columns["id"], texts, strict=True))
        return Records(manifest, runs, inputs)
