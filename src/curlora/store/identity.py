"""Decide whether two runs are the same experiment, from the fields that they store."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from curlora.hashing import digest
from curlora.store.manifest import Manifest, ModelInfo
from curlora.store.run_records import RunInfo


class ModelIdentity(NamedTuple):
    """The properties that decide a base model's outputs. Its name and folder do not count."""

    revision: str
    dtype: str
    quantize: str | None
    pooling: str | None = None

    @classmethod
    def of(cls, model: ModelInfo) -> "ModelIdentity":
        """Return the identity of the base `model` that a manifest records."""
        settings = model.settings
        return cls(model.revision, model.dtype, settings.get("quantize"), settings.get("pooling"))

    @property
    def key(self) -> str:
        """The hash of the untrained model's identity, from which every other key derives."""
        parts = [self.revision, self.dtype, self.quantize]
        if self.pooling:
            parts.append(self.pooling)
        return digest(*parts)

    @property
    def precision(self) -> str:
        """The dtype and any quantisation as text, such as "bfloat16, 4bit"."""
        return ", ".join(filter(None, [self.dtype, self.quantize]))

    def __str__(self) -> str:
        pooling = f", {self.pooling} pooling" if self.pooling else ""
        return f"revision {self.revision[:12]}, {self.precision}{pooling}"


@dataclass(frozen=True)
class RunIdentity:
    """Everything that a run's results depend on, apart from its seed and its order of tasks.

    Args:
        model: The base model, or None for predictions that another framework made.
        settings: The method, prompts, rows and users' code, by the names that messages use.
    """

    model: ModelIdentity | None
    settings: dict[str, Any]

    @classmethod
    def of(cls, manifest: Manifest, run: RunInfo) -> "RunIdentity":
        """Collect the identity of a stored run.

        Args:
            manifest: The manifest of the run's folder.
            run: The run's record.
        """
        titles = [stage.title for stage in run.stages if stage.title]
        settings: dict[str, Any] = {"method": run.settings, "checkpoints": titles}
        for task in manifest.tasks:
            rows = task.train and task.train.digest
            settings[f"task {task.name}"] = [rows, task.format, task.head, task.scoring_key]
        for stage in run.stages:
            settings |= {k: v for k, v in stage.identity.items() if k not in ("seed", "tasks")}
        return cls(ModelIdentity.of(manifest.model) if manifest.model else None, settings)

    def differences(self, other: "RunIdentity") -> list[str]:
        """Describe each thing that changed from this identity to `other`.

        Args:
            other: The later of the two.
        Returns:
            A clause for each difference, such as "`rank` was 8 and is now 4". Empty if none.
        """
        old = {"model": self.model, **self.settings}
        new = {"model": other.model, **other.settings}
        keys = [key for key in old | new if old.get(key, ...) != new.get(key, ...)]
        # A stage that trains other tasks differs in all their settings too, which says no more.
        if "tasks" in keys:
            keys = ["tasks"]
        return [
            f"`{key}` was {old.get(key, 'the default')} and is now {new.get(key, 'the default')}"
            for key in keys
        ]
