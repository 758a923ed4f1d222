"""Find a base model and its fine-tunes, build their suite, and measure one model at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from os import PathLike, fspath
from typing import Any

from curlora.checkpoints.as_trained import as_trained
from curlora.checkpoints.folders import base_files, is_adapter
from curlora.checkpoints.room import require_room
from curlora.checkpoints.stages import find_base_model
from curlora.checkpoints.trainer_folders import out_of_order_warnings
from curlora.config.load_options import LoadOptions
from curlora.diff.cache import Cache
from curlora.diff.choosing import DiffOptions, SuiteBuilder
from curlora.diff.forecast import say_how_long, suite_work
from curlora.diff.measure import confirm_suspects, measure_source
from curlora.diff.measurement import Measurement
from curlora.diff.suite import Suite
from curlora.diff.user_tasks import task_findings
from curlora.errors import InputError
from curlora.findings.wording import make_finding
from curlora.hashing import digest
from curlora.model.loading import quiet_libraries
from curlora.model.memory import LESS_MEMORY
from curlora.model.tensors import is_out_of_memory
from curlora.progress import Progress
from curlora.runtime import runtime
from curlora.store.finding_records import Finding
from curlora.targets.in_memory import LoadedModel
from curlora.targets.saved_base import SavedBase
from curlora.targets.sources import Base, LoadedBase, resolve
from curlora.targets.target import Source


class ModelSeries:
    """A base model and its fine-tunes. Making one reads the user's files, and loads no weights.

    Args:
        models: The fine-tunes, in order. Each is a folder, a Hub id or a model in memory.
        base: The base model, given likewise. None means the first fine-tune's own base.
        tokenizer: The tokenizer of a base model in memory.
        options: What to measure.
        loading: How to load a saved base model.
        progress: Shows progress and notices.
    """

    def __init__(
        self,
        models: Sequence[Any],
        base: Any,
        tokenizer: Any,
        options: DiffOptions,
        loading: LoadOptions,
        progress: Progress,
    ) -> None:
        self._models = models
        self._progress = progress
        self._options = options
        names = [fspath(model) for model in models if isinstance(model, str | PathLike)]
        self.base = _find_base(models, base, tokenizer, loading, progress)
        self.suite = build_suite(self.base, options, progress)
        self._sources: list[Source] = []
        self._findings = suite_findings(self.suite, self.base)
        self._findings += [
            make_finding("out-of-order", message) for message in out_of_order_warnings(names)
        ]
        for finding in self._findings:
            progress.say(finding.message)

    def load(self) -> None:
        """Load the base model, and check each fine-tune's files against it."""
        if isinstance(self.base, SavedBase):
            are_adapters = all(isinstance(m, str) and is_adapter(m) for m in self._models)
            require_room(self.base.shared, ["dtype", "quantize"] if are_adapters else ["dtype"])
            work = suite_work(self.suite) * (1 + len(self._models))
            say_how_long(self.base.shared, work, self._progress)
        self.base.load(self._progress)
        if self.base.tokenizer.thinks_unasked:  # so it can be given the checks of thinking too
            self.suite = build_suite(self.base, self._options, Progress())
        self._sources = resolve(self._models, self.base, self._progress.say)
        sources = [self.base.source(), *self._sources]
        key = digest(
            [source.fingerprint for source in sources],
            self.suite.diff_info().model_dump(),
            [task.model_dump(mode="json") for task in self.suite.task_infos()],
            [text.digest for text in self.suite.texts],
        )
        if len(set(runtime().gather(lambda: key))) > 1:
            raise InputError(
                "The processes have different data, models or settings. Give every machine the "
                "same files and the same command."
            )

    def measure_all(self, cache: Cache) -> tuple[Measurement, dict[str, Measurement]]:
        """Measure the base model, and then each fine-tune. Return those results by name."""
        suite = self.suite
        progress = self._progress
        base = measure_source(self.base.source(), suite, cache=cache, progress=progress)
        base.findings = self._findings
        tuned = {
            source.name: measure_source(source, suite, base, cache=cache, progress=progress)
            for source in self._sources
        }
        for source in self._sources:
            found = tuned[source.name]
            pair = (self.base.source(), source)
            confirmed = confirm_suspects(*pair, suite, found, cache=cache, progress=progress)
            found.findings = [*found.findings, *confirmed]
        return base, tuned


def build_suite(base: Base, options: DiffOptions, progress: Progress) -> Suite:
    """Return the suite that the options ask for, and tell the user what is left out of it."""
    suite = Suite(base.name, inspects_weights=True)
    builder = SuiteBuilder(suite, base.text_tokenizer, base.is_chat, options.limit)
    builder.add_all(options)
    for notice in dict.fromkeys(builder.notices):
        progress.say(notice)
    return builder.suite


def suite_findings(suite: Suite, base: Base) -> list[Finding]:
    """Return the findings about the rows of the user's tasks."""
    findings = []
    for task in suite.tasks:
        if task.kind == "task":
            findings += task_findings(task.data, task.settings, base.text_tokenizer)
    return findings


@contextmanager
def running_models() -> Iterator[None]:
    """Silence the libraries' logs, and turn running out of memory into an `InputError`."""
    try:
        with quiet_libraries():
            yield
    except (RuntimeError, MemoryError, InputError) as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(f"Memory ran out, even one row at a time. {LESS_MEMORY}") from None


def _find_base(
    models: Sequence[Any], base: Any, tokenizer: Any, loading: LoadOptions, progress: Progress
) -> Base:
    """Return the base model: the one given, or else the one that the first fine-tune is on.

    A base that is in memory gives a `LoadedBase`, and one that is named gives a `SavedBase`.
    """
    first, last = models[0], models[-1]
    if isinstance(base, str | PathLike):
        files = base_files(fspath(base))
    elif base is None and isinstance(first, str):
        files = find_base_model(first)
    else:
        loading.require_only_device("a base model in memory")
        return LoadedBase(LoadedModel.base_of(first, base, tokenizer))
    # It may have been taught to chat, in a template that only the fine-tune has.
    template_from = last if isinstance(last, str) else None
    names = [model for model in models if isinstance(model, str)]
    return SavedBase(as_trained(files, names, loading, progress.say), loading, template_from)
