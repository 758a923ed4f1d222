"""The texts that perplexity is measured on."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from curlora.data.sources import locate
from curlora.data.table import read_table
from curlora.experiment import Perplexity
from curlora.identity import digest


@dataclass(frozen=True)
class TextData:
    settings: Perplexity
    text: str

    @property
    def name(self) -> str:
        return self.settings.title

    @cached_property
    def digest(self) -> str:
        return digest(self.text)


def load_text(settings: Perplexity, data_dir: Path | None) -> TextData:
    path = locate(settings.source, data_dir)
    if path.suffix == ".txt":
        return TextData(settings, path.read_text(encoding="utf-8"))
    rows = read_table(path).column(settings.column, "perplexity.column")
    return TextData(settings, settings.join.join(rows))
