"""The text that perplexity is measured on, and how."""

from pathlib import PurePath
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from curlora.experiment.base import Count, Name, Settings, mistake
from curlora.experiment.builtin import BUILTIN
from curlora.experiment.sources import Source


def _builtin_or_file(source: Any) -> Any:
    return {"builtin": source} if isinstance(source, str) and source in BUILTIN else source


TextSource = Annotated[Source, BeforeValidator(_builtin_or_file)]


class Perplexity(Settings):
    shorthand = "source"

    source: TextSource = Source(builtin="wikitext2")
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
        source = self.source
        place = PurePath(source.path or source.hub or "text").name.removesuffix(".gz")
        return self.name or source.builtin or PurePath(place).stem or "text"

    @model_validator(mode="after")
    def _refuse_gaps(self) -> Self:
        if self.stride and self.window and self.stride > self.window:
            raise mistake("is above the window, which would skip tokens. Lower it.", "stride")
        return self
