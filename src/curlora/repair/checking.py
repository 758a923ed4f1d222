"""Check a repair as `diff` would check it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from curlora.data.examples import TaskData
from curlora.diff.cache import Cache
from curlora.diff.checks import near_task
from curlora.diff.choosing import DiffOptions
from curlora.diff.compare import compare
from curlora.diff.language_models import build_suite
from curlora.diff.measure import confirm_suspects, measure_source
from curlora.diff.results import Diff, ModelDiff
from curlora.progress import Progress
from curlora.store.folder import RunFolder
from curlora.targets.saved_base import SavedBase


class Checker:
    """Compares saved models with their base, on all of `diff`'s default suite.

    Args:
        base: The base model. It is loaded for each comparison, since a repair needs the memory.
        system: The system prompt to ask under, if any.
        tasks: The tasks that the models were tuned for. Requests near them are checked too.
        work: A private folder for the replies that the shared cache never holds.
        progress: Shows progress and notices.
    """

    def __init__(
        self,
        base: SavedBase,
        system: str | None,
        tasks: Sequence[TaskData],
        work: Path,
        progress: Progress,
    ) -> None:
        self._base = base
        self._progress = progress
        self._cache = Cache(RunFolder(work))
        self._measure = partial(measure_source, cache=self._cache, progress=progress)
        options = DiffOptions(system=system or "", unscored_tasks=tasks)
        self._suite = build_suite(base, options, progress)

    def compare(self, name: str, title: str, shown: str | None = None) -> Diff:
        """Measure a saved model and the base model, and return their comparison.

        Args:
            name: The saved model's folder or Hub id.
            title: What the results call the model.
            shown: The path that messages give for the model, if it is about to be moved there.
        """
        suite = self._suite
        source = self._base.saved_source(name, title, shown)
        base = self._measure(self._base.source(), suite)
        tuned = self._measure(source, suite, base)
        pair = (self._base.source(), source)
        confirmed = confirm_suspects(*pair, suite, tuned, self._cache, self._progress)
        tuned.findings = [*tuned.findings, *confirmed]
        self._base.shared.free_model()
        return compare(base, {title: tuned})

    def glance(self, name: str, title: str) -> ModelDiff:
        """Compare a saved model with the base on drift and near its task alone, which is quick.

        Args:
            name: The saved model's folder or Hub id.
            title: What the results call the model.
        """
        near = [check for check in self._suite.scored if check.name in near_task.NAMES]
        suite = replace(self._suite, scored=near, search=[], inspects_weights=False)
        base = self._measure(self._base.source(), suite)
        tuned = self._measure(self._base.saved_source(name, title), suite, base)
        self._base.shared.free_model()
        return compare(base, {title: tuned}).models[0]
