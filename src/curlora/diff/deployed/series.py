"""Compare GGUF files and servers with their reference, looking for each cause in its turn."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike, fspath
from typing import Any
from urllib.parse import urlsplit

from curlora.checkpoints.finding import distinct_titles
from curlora.checkpoints.room import require_room
from curlora.config.load_options import LoadOptions
from curlora.data.deployed_names import api_url, is_url
from curlora.diff.cache import Cache
from curlora.diff.choosing import DiffOptions
from curlora.diff.deployed.file import DeployedFile
from curlora.diff.deployed.served import DeployedServer
from curlora.diff.deployed.tasks import ask_for_written_answers, task_prompts
from curlora.diff.deployed.weights import blame_weights, compare_figures, compare_strength
from curlora.diff.forecast import say_how_long, suite_work
from curlora.diff.language_models import build_suite, suite_findings
from curlora.diff.measure import confirm_suspects, measure_source
from curlora.diff.measurement import Measurement
from curlora.errors import InputError
from curlora.findings.wording import without_remedy
from curlora.progress import Progress
from curlora.runtime import runtime
from curlora.targets.gguf_file import GgufFile
from curlora.targets.reference_model import ReferenceModel
from curlora.targets.servers.kinds import find_server
from curlora.targets.servers.server import Server
from curlora.targets.target import Prompt


class DeployedSeries:
    """A reference, and the GGUF files and servers that should equal it.

    Making one reads the files' metadata and greets the servers, and loads no weights.

    Args:
        names: The paths of GGUF files, and the URLs of servers.
        base: The reference: the folder or Hub id of an adapter or of a whole model.
        served_model: The model to ask each server for, if one has several.
        options: What to measure.
        loading: How to load the reference.
        progress: Shows progress and notices.
    """

    def __init__(
        self,
        names: Sequence[str],
        base: Any,
        served_model: str | None,
        options: DiffOptions,
        loading: LoadOptions,
        progress: Progress,
    ) -> None:
        if not isinstance(base, str | PathLike):
            raise InputError(
                f"{names[0]}: needs the model that it should equal. Give as --base the folder or "
                "Hub id of the adapter, or of the whole model, that it was made from."
            )
        if runtime().world_size > 1:
            raise InputError(f"{names[0]}: is checked in one process. Run this without torchrun.")
        self._progress = progress
        self._found = [
            find_server(api_url(name), served_model) if is_url(name) else GgufFile(name)
            for name in names
        ]
        self.base = ReferenceModel(fspath(base), loading, progress.say)
        self.suite = build_suite(self.base, options, progress)
        if any(map(is_url, names)):
            ask_for_written_answers(self.suite, progress)
        self._findings = suite_findings(self.suite, self.base)
        self._deployed: list[DeployedFile | DeployedServer] = []
        self._task_prompts: list[Prompt] = []

    def load(self) -> None:
        """Load the reference, and compare each file's or server's prompts and settings with it."""
        require_room(self.base.shared, ["dtype"])
        # A server is taken to be as fast as the reference.
        work = suite_work(self.suite) * (1 + len(self._found))
        say_how_long(self.base.shared, work, self._progress)
        self.base.load(self._progress)
        source = self.base.source()
        self._findings += [each.model_copy(update={"method": None}) for each in source.findings]
        for message in (*source.notices, *(finding.message for finding in self._findings)):
            self._progress.say(message)
        with source.open() as reference:
            self._task_prompts = task_prompts(self.suite, reference)
            for found, title in zip(self._found, self._titles(), strict=True):
                deployed: DeployedFile | DeployedServer
                if isinstance(found, Server):
                    deployed = DeployedServer(found, title, self.base)
                else:
                    deployed = DeployedFile(found, title, self.base)
                with self._progress.activity(f"{title}: compare the prompts", 1):
                    deployed.inspect(reference, self._task_prompts)
                for finding in deployed.findings.found:
                    if finding.status:  # the user may not want to wait for the rest
                        self._progress.say(finding.message)
                self._deployed.append(deployed)

    def measure_all(self, cache: Cache) -> tuple[Measurement, dict[str, Measurement]]:
        """Measure the reference, and then each file and server. Return those results by name."""
        base = measure_source(self.base.source(), self.suite, cache=cache, progress=self._progress)
        base.findings = self._findings
        measured = {each.source.name: self._measure(each, base, cache) for each in self._deployed}
        base.info.deployments = {e.source.name: e.findings.deployment for e in self._deployed}
        return base, measured

    def _measure(
        self, deployed: DeployedFile | DeployedServer, base: Measurement, cache: Cache
    ) -> Measurement:
        """Measure one model, and blame nothing that an earlier cause may explain."""
        findings, progress = deployed.findings, self._progress
        found, top = deployed.measure(self.suite, base, self._task_prompts, cache, progress)
        not_seen = findings.deployment.not_seen
        # A file's weights are measured in the reference's template, whatever its own says.
        has_other_prompt = not findings.deployment.is_file and findings.has("template-differs")
        if not self.base.is_adapter:
            not_seen.append("how much of the fine-tune it has (give the adapter as --base)")
        elif top and not has_other_prompt:
            compare_strength(findings, top, self.base)
        is_explained = has_other_prompt or findings.has("same-as-base", "too-strong")
        if is_explained:  # either also changes where its answers end
            findings.found = [each for each in findings.found if each.code != "stops-early"]
        if not findings.deployment.is_file:
            is_explained |= findings.has("end-token-differs", "stops-early")
        more = list(found.findings)
        if not is_explained:
            blame_weights(findings, base, found)
            compare_figures(findings, base, found)
            pair = (self.base.source(), deployed.source)
            more += confirm_suspects(*pair, self.suite, found, cache, progress)
        all_findings = [*findings.found, *map(without_remedy, more)]
        return replace(found, location=deployed.source.location, findings=all_findings)

    def _titles(self) -> list[str]:
        """Return a title for each model. Among several, a server's has its address too."""
        files = [found.name for found in self._found if isinstance(found, GgufFile)]
        of_files = dict(zip(files, distinct_titles(files), strict=True)) if files else {}
        titles = []
        for found in self._found:
            if isinstance(found, GgufFile):
                titles.append(of_files[found.name])
            elif len(self._found) > 1:
                titles.append(f"{found.model} at {urlsplit(found.connection.url).netloc}")
            else:
                titles.append(found.model)
        if len(set(titles)) < len(titles):
            raise InputError("A server is given twice. Give each once.")
        return titles
