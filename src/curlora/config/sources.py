"""Where rows and texts come from: files, data sets, or Python objects."""

import codecs
import re
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationInfo,
    WithJsonSchema,
    model_validator,
)

from curlora.config.base import Count, Name, OneOrMore, Settings, config_error
from curlora.config.builtin import BUILTIN

READING_OPTIONS = {"encoding", "separator", "quotes", "header", "columns"}
"""The settings of a source that hold for any file that was saved in the same way."""
FROM_PYTHON = "given from Python"
"""What a saved experiment holds in place of rows or a function."""

PLACES = ("path", "builtin", "hub", "rows")
FILE_SETTINGS = ("separator", "quotes", "encoding", "header", "columns", "sheet")
_FILE_NAME = re.compile(r"\S+\.(csv|tsv|jsonl?|parquet|xlsx|txt|md|gz)")
_SETTINGS_OF = {
    "path": {"split", *FILE_SETTINGS},
    "builtin": {"split"},
    "hub": {"split", "config", "revision"},
    "rows": set(),
}


def resolve_user_path(value: Any, info: ValidationInfo) -> Any:
    """Resolve the path string `value` relative to the experiment file's folder.

    The folder comes from pydantic's `info.context`. A value that is not a string is returned
    unchanged, and a URL raises a `config_error`.
    """
    if not isinstance(value, str):
        return value
    if "://" in value:
        raise config_error("is a web address. Download the file, or name a data set with `hub`.")
    folder: Path = (info.context or {}).get("folder", Path())
    try:
        path = folder / Path(value).expanduser()
        # An experiment written on Windows works elsewhere too.
        return path if "\\" not in value or path.exists() else folder / value.replace("\\", "/")
    except (RuntimeError, OSError) as error:
        raise config_error(f"is not a usable path ({error}). Correct it.") from None


def _validate_portion(value: Any) -> Any:
    """Return `value` if it is a fraction between 0 and 1 or a count of rows; otherwise raise."""
    if (type(value) is float and 0 < value < 1) or (type(value) is int and value >= 1):
        return value
    raise config_error(
        f"should be a share below 1, like 0.2, or a number of rows, but is {value!r}."
    )


def _validate_separator(separator: str) -> str:
    """Return the cell separator as one character, with `tab` converted to a tab character."""
    character = {"tab": "\t", "\\t": "\t"}.get(separator, separator)
    if len(character) != 1 or character in '"\r\n':
        raise config_error('should be one character, like ";", or `tab`.')
    return character


def _validate_hub_id(name: str) -> str:
    if not re.fullmatch(r"[\w.-]+/[\w.-]+", name):
        raise config_error("should be an id like `nyu-mll/glue`, with its owner and no address.")
    return name


def _validate_encoding(name: str) -> str:
    """Return Python's canonical name for a text encoding, or raise if there is no such encoding."""
    try:
        "".encode(name)
        return codecs.lookup(name).name
    except (LookupError, ValueError):
        raise config_error(
            f'"{name}" is not an encoding. Try utf-8, cp1252 or shift_jis.'
        ) from None


@dataclass(frozen=True, eq=False)
class GivenRows:
    """A list or a data frame, wrapped so that nothing prints, compares or stores it."""

    data: Any

    def __repr__(self) -> str:
        return f"<rows at {id(self.data):#x}>"


def holds_rows(value: Any) -> bool:
    """Return whether `value` looks like in-memory rows: it has a length, and is no str or dict."""
    return not isinstance(value, str | dict) and hasattr(value, "__len__")


def _is_file_name(value: Any) -> bool:
    return isinstance(value, str) and bool(_FILE_NAME.fullmatch(value))


def _wrap_rows(value: Any) -> GivenRows:
    """Wrap in-memory rows in `GivenRows`. The placeholder `FROM_PYTHON` gives one with no data."""
    if isinstance(value, GivenRows):
        return value
    if isinstance(value, str) and value == FROM_PYTHON:
        return GivenRows(None)
    if not (holds_rows(value) or isinstance(value, dict)):
        raise config_error("should be a list of rows or a data frame. For a file, use `path`.")
    return GivenRows(value)


Cell = bool | int | float | str
UserPath = Annotated[Path, BeforeValidator(resolve_user_path)]
Portion = Annotated[
    Annotated[float, Field(gt=0, lt=1)] | Count,
    BeforeValidator(_validate_portion),
]
Rows = Annotated[
    GivenRows,
    PlainValidator(_wrap_rows),
    PlainSerializer(lambda _: FROM_PYTHON),
    WithJsonSchema({"anyOf": [{"type": "array"}, {"const": FROM_PYTHON}]}),
]


class DataSource(Settings):
    """One place to read from, and how to read it."""

    shorthand = "path"

    path: UserPath | None = None
    """A file, a folder or a pattern like `train-*.parquet`, relative to the experiment file."""
    builtin: str | None = None
    """A built-in data set, read from the Hub or from `--data-dir`."""
    hub: Annotated[str, AfterValidator(_validate_hub_id)] | None = None
    """The id of a data set on the Hugging Face Hub."""
    rows: Rows | None = None
    """From Python: a list or a data frame. It is never stored with the results."""

    config: str | None = None
    """Which configuration of a Hub data set."""
    revision: str | None = None
    """A branch, tag or commit of a Hub data set."""
    split: str | None = None
    """Which split of a data set or a folder, or which list in a JSON file that holds several."""

    separator: Annotated[str, AfterValidator(_validate_separator)] | None = None
    """What separates a text file's cells, if detection fails."""
    quotes: bool | None = None
    """Whether a `"` at the start of a cell encloses it (true) or is ordinary text (false)."""
    encoding: Annotated[str, AfterValidator(_validate_encoding)] | None = None
    """A text file's encoding, if detection fails."""
    header: Count | None = None
    """The line that holds the column names, if detection fails."""
    columns: Annotated[list[str], Field(min_length=1)] | None = None
    """Names for the columns of a file that has no header."""
    sheet: str | None = None
    """Which sheet of a workbook."""

    @model_validator(mode="before")
    @classmethod
    def _accept_bare_rows(cls, value: Any) -> Any:
        """Expand a bare list or data frame into `{rows: value}`. Reject lists of file names."""
        if isinstance(value, list) and value and all(map(_is_file_name, value)):
            raise config_error(
                "takes one file, or a pattern like `part-*.csv`. Or make a task of each."
            )
        return {"rows": value} if holds_rows(value) else value

    @model_validator(mode="after")
    def _require_one_location(self) -> Self:
        """Require exactly one of `path`, `builtin`, `hub` and `rows`, and only its settings."""
        places = [place for place in PLACES if getattr(self, place) is not None]
        if len(places) != 1:
            raise config_error("give one of: a file's `path`, a `hub` id, or a `builtin` data set.")
        for key in DataSource.model_fields:
            if key not in (*PLACES, *_SETTINGS_OF[places[0]]) and getattr(self, key) is not None:
                raise config_error(f"has no effect with `{places[0]}`. Remove it.", key)
        if self.header and self.columns:
            raise config_error("is for a file with no header. Remove it, or `header`.", "columns")
        return self


class RowSource(DataSource):
    """A source of a task's rows, of which `limit` may keep a sample."""

    where: dict[str, Annotated[list[Cell], OneOrMore, Field(min_length=1)]] | None = None
    """Use only the rows that have this value, or one of these values, in each named column."""
    limit: Count | None = None
    """Use at most this many rows."""
    sample: Literal["stratified", "balanced", "first"] = "stratified"
    """Which rows `limit` keeps: the classes in proportion, in equal numbers, or the first rows."""

    @model_validator(mode="after")
    def _sample_needs_limit(self) -> Self:
        if self.limit is None and self.sample == "stratified" and "sample" in self.given():
            raise config_error(
                "has no effect without `limit`. Set a limit, or remove it.", "sample"
            )
        return self


def _builtin_or_file(source: Any) -> Any:
    """Expand a built-in data set's name into `{builtin: name}`. Other values pass unchanged."""
    return {"builtin": source} if isinstance(source, str) and source in BUILTIN else source


TextSource = Annotated[DataSource, BeforeValidator(_builtin_or_file)]


class TextConfig(Settings):
    """A text to measure perplexity on, and the windows to measure it in."""

    shorthand = "source"

    source: TextSource = DataSource(builtin="wikitext2")
    """`wikitext2`, a text file, a folder of them, or any source of a table."""
    name: Name | None = None
    """What the report calls the text. By default its file or data set."""
    column: str = "text"
    """The column to read, if the source is a table."""
    join: str = "\n\n"
    """What goes between a table's rows, or a folder's files."""
    max_tokens: Annotated[int, Field(ge=2)] | None = None
    """Use only the text's first tokens."""
    window: Annotated[int, Field(ge=2)] | None = None
    """Tokens in one forward pass. By default 1024, or the model's limit if that is lower."""
    stride: Count | None = None
    """Tokens from the start of one window to the next. By default the window."""
    after_each_task: bool = False
    """Measure after every task, not only before the first and after the last."""

    @property
    def title(self) -> str:
        """The text's name in reports: `name`, or else the name of its data set or file."""
        source = self.source
        place = PurePath(source.path or source.hub or "text").name.removesuffix(".gz")
        return self.name or source.builtin or PurePath(place).stem or "text"

    @model_validator(mode="after")
    def _refuse_stride_above_window(self) -> Self:
        if self.stride and self.window and self.stride > self.window:
            raise config_error("is above the window, which would skip tokens. Lower it.", "stride")
        return self
