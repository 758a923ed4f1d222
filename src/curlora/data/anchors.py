"""The general text that users give to the `anchor` strategy."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from curlora.data.texts import TextData, load_text
from curlora.errors import InputError
from curlora.experiment import Experiment
from curlora.experiment.strategies import AnchorSettings, StrategySettings

_PHRASE_WORDS = 13
_MOST_SHARED = 0.05  # unrelated texts still share boilerplate


@dataclass(frozen=True)
class AnchorTexts:
    by_source: dict[str, str] = field(default_factory=dict)

    def filled_in(self, settings: StrategySettings) -> dict[str, Any]:
        """A strategy's options, with the text itself in place of its source."""
        if isinstance(settings, AnchorSettings) and settings.text:
            return settings.options() | {"text": self.by_source[repr(settings.text)]}
        return settings.options()


def load_anchor_texts(
    experiment: Experiment, measured: Iterable[TextData], data_dir: Path | None
) -> AnchorTexts:
    sources = {
        repr(strategy.text): strategy.text
        for method in experiment.methods
        for strategy in method.strategies
        if isinstance(strategy, AnchorSettings) and strategy.text
    }
    anchors = {key: load_text(source, data_dir) for key, source in sources.items()}
    for text in measured:
        for anchor in anchors.values():
            if _overlaps(anchor.text, text.text):
                raise InputError(
                    f"anchor: its text ({anchor.name}) overlaps the text that perplexity is "
                    f"measured on ({text.name}), which would flatter the result. Give it another "
                    "text, or none."
                )
    return AnchorTexts({key: anchor.text for key, anchor in anchors.items()})


def _overlaps(first: str, second: str) -> bool:
    shorter, longer = sorted((first.split(), second.split()), key=len)
    size = min(_PHRASE_WORDS, len(shorter))

    def phrases(words: list[str]) -> Iterable[int]:
        return (hash(tuple(words[i : i + size])) for i in range(len(words) - size + 1))

    own = set(phrases(shorter))
    shared = len(own.intersection(phrases(longer))) > _MOST_SHARED * len(own)
    return shared or first.strip() in second or second.strip() in first
