"""Where rows and texts come from."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ValidationInfo, model_validator

from curlora.experiment.base import Count, Settings, mistake


def _beside_experiment(value: Any, info: ValidationInfo) -> Any:
    if not isinstance(value, str):
        return value
    folder: Path = (info.context or {}).get("folder", Path())
    return folder / Path(value).expanduser()


UserPath = Annotated[Path, BeforeValidator(_beside_experiment)]


class Source(Settings):
    shorthand = "path"

    path: UserPath | None = None
    """A file, relative to the experiment file."""
    builtin: str | None = None
    """A built-in data set, read from the Hub or from `--data-dir`."""
    split: str | None = None

    @model_validator(mode="after")
    def _name_one_place(self) -> Self:
        if (self.path is None) == (self.builtin is None):
            raise mistake("give the `path` of a file, or the name of a `builtin` data set.")
        if self.path and self.split:
            raise mistake("has no effect on a file. Remove it.", "split")
        return self


class RowSource(Source):
    limit: Count | None = None
    """Use at most this many rows."""
    sample: Literal["stratified", "balanced", "first"] = "stratified"
    """Which rows `limit` keeps: the classes in proportion, in equal numbers, or the first rows."""

    @model_validator(mode="after")
    def _sample_needs_limit(self) -> Self:
        if self.limit is None and self.sample == "stratified" and "sample" in self.given():
            raise mistake("has no effect without `limit`. Set a limit, or remove it.", "sample")
        return self
