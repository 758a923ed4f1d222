"""Measure a model on a server: what it reads, where it stops, and what it writes."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace

from curlora.chat.dialogue import Request
from curlora.chat.open_prompts import LONG_CONTEXT
from curlora.diff.cache import Cache
from curlora.diff.checks.long_context import NAME, SHORTEST_CONTEXT, long_context
from curlora.diff.deployed.findings import Findings
from curlora.diff.deployed.prompt import compare_prompts
from curlora.diff.deployed.sampling import compare_sampling
from curlora.diff.deployed.stopping import check_stopping
from curlora.diff.measure import measure
from curlora.diff.measurement import Measurement
from curlora.diff.results import DEPLOYED_LIMITS
from curlora.diff.suite import PROMPTS, Suite
from curlora.errors import InputError
from curlora.findings.wording import join_words
from curlora.progress import Progress
from curlora.store.finding_records import Finding
from curlora.targets.local import LocalTarget
from curlora.targets.reference_model import ReferenceModel
from curlora.targets.servers.completions import IMPOSSIBLE, Completion
from curlora.targets.servers.connection import RefusedError
from curlora.targets.servers.server import Rendering, Server
from curlora.targets.servers.target import HttpTarget
from curlora.targets.target import Prompt
from curlora.targets.top_k_drift import top_k_divergence
from curlora.targets.top_tokens import TopTokens

_ASKED_TWICE = 24


@dataclass(frozen=True)
class ServerSource:
    """A `Source` whose model is on a server. Opening it loads the reference, to score its tokens.

    Args:
        name: What reports call the model.
        server: The server, and the model on it.
        reference: The model that it should equal.
    """

    name: str
    server: Server
    reference: ReferenceModel
    findings: Sequence[Finding] = ()
    fingerprint: None = None
    is_adapter: bool = False

    @property
    def location(self) -> str:
        """The server's URL."""
        return self.server.connection.url

    @contextmanager
    def open(self) -> Iterator[HttpTarget]:
        """Yield the model as a target."""
        with self.reference.source().open() as reference, closing(self.server.connection):
            yield HttpTarget(self.name, self.server, reference)


class DeployedServer:
    """A model on a server that should equal a reference.

    Args:
        server: The server, and the model on it.
        title: What reports call it.
        reference: The model that it should equal.
    """

    def __init__(self, server: Server, title: str, reference: ReferenceModel) -> None:
        self._server = server
        self._reference = reference
        self.source = ServerSource(title, server, reference)
        self.findings = Findings(title, server.describe())

    def inspect(self, reference: LocalTarget, task_prompts: Sequence[Prompt]) -> None:
        """Compare the server's prompts and its default settings with the reference's.

        Raises:
            InputError: It cannot answer a plain question, with log-probabilities.
        """
        target = HttpTarget(self.source.name, self._server, reference)
        self._require_logprobs(target)

        def render(request: Request) -> Rendering:
            [answer] = target.complete([request], 1)
            shown = self._server.render(request, target.template_arguments())
            return shown._replace(length=answer.tokens_read or None)

        compare_prompts(self.findings, reference, task_prompts, render)
        self._try_long_prompt(target)
        defaults = self._server.default_sampling()
        if defaults:
            compare_sampling(self.findings, defaults, self._reference.generation_settings())
        else:
            self.findings.deployment.not_seen.append("its default sampling (it does not show that)")

    def measure(
        self,
        suite: Suite,
        base: Measurement,
        task_prompts: Sequence[Prompt],
        cache: Cache,
        progress: Progress,
    ) -> tuple[Measurement, TopTokens | None]:
        """Ask the server everything. Return that, and its likeliest tokens along its answers."""
        top = None
        try:
            with self.source.open() as target:
                if suite.prompts:
                    top = self._read_answers(target, suite, base, task_prompts, progress)
                suite = replace(suite, inspects_weights=False)
                found = measure(target, suite, base, cache=cache, progress=progress)
        except RefusedError as error:
            found = Measurement(base.info, base.tasks, refused={"anything": error.reason})
        self._report_refusals(found)
        return found, top

    def _read_answers(
        self,
        target: HttpTarget,
        suite: Suite,
        base: Measurement,
        task_prompts: Sequence[Prompt],
        progress: Progress,
    ) -> TopTokens | None:
        """Look at how the server writes, token by token. Return its likeliest tokens, if usable."""
        prompts = [Prompt.of(example) for _, example in suite.prompts]
        tokens = suite.prompt_tokens
        title = f"{target.name}: answer the {PROMPTS}"
        with progress.activity(title, len(prompts)) as advance:
            answers, top = target.with_top_tokens(prompts, tokens, advance)
        requests = target.reference.requests(prompts, tokens)
        check_stopping(self.findings, target, requests, answers, base)
        self._measure_own_drift(target, requests, answers, tokens)
        written = sum(len(answer.positions) for answer in answers)
        if 2 * sum(top.last) <= written:
            evidence = (
                f"its drift rests on only {sum(top.last):,} of the {written:,} tokens that it "
                "wrote, since the rest could not be matched with the reference's."
            )
            self.findings.add("tokens-unmatched", "inconclusive", evidence, "unmatched")
            return None
        if task_prompts:
            with suppress(RefusedError):  # which is reported when the task is scored
                _, top = target.with_top_tokens([*prompts, *task_prompts], tokens)
        return top

    def _require_logprobs(self, target: HttpTarget) -> None:
        """Raise `InputError` unless the server answers, and lists its likeliest tokens."""
        url = self._server.connection.url
        requests = target.reference.requests([Prompt("Name three colours.")], 4)
        target.complete(requests, 4)
        try:
            [answer] = target.complete(requests, 4, top_k=self._server.top_k)
        except RefusedError as error:
            problem = f"refuses to list log-probabilities, with {error.reason}"
        else:
            listed = [token for each in answer.positions for token in each.top[1:]]
            if not answer.text or any(token.logprob > IMPOSSIBLE for token in listed):
                return
            problem = "does not list the log-probabilities of its likeliest tokens"
        raise InputError(
            f"{url}: {problem}. Drift cannot be measured without `top_logprobs`. Turn that on or "
            "update the server, or give `diff` the file that it serves."
        )

    def _try_long_prompt(self, target: HttpTarget) -> None:
        """Report a server that refuses a long prompt or, worse, silently cuts it."""
        tokenizer = target.reference.tokenizer
        if tokenizer.max_length and tokenizer.max_length < SHORTEST_CONTEXT:
            return
        text = long_context(tokenizer.raw, tokenizer.max_length).document
        [request] = target.reference.requests([Prompt(text)], 1, longest=LONG_CONTEXT)
        length = len(request.tokens)
        try:
            [answer] = target.complete([request], 1)
        except RefusedError as error:
            if error.is_about_length:
                evidence = f"it refuses a prompt of {length:,} tokens, with {error.reason}."
                self.findings.add("context-shorter", "moved", evidence, "context")
            else:
                self.findings.refused["a long prompt"] = error.reason
            return
        if answer.tokens_read and answer.tokens_read < 0.9 * length:
            evidence = f"it silently cuts a prompt of {length:,} tokens to {answer.tokens_read:,}."
            self.findings.add("template-differs", "broken", evidence, "context")

    def _measure_own_drift(
        self,
        target: HttpTarget,
        requests: Sequence[Request],
        answers: Sequence[Completion],
        max_tokens: int,
    ) -> None:
        """Ask some prompts again, in other batches, and record how far the two answers differ."""
        top_k = self._server.top_k
        again = target.complete(requests[:_ASKED_TWICE], max_tokens, top_k=top_k, at_once=1)
        divergences = []
        for first, second in zip(answers, again, strict=False):
            for one, other in zip(first.positions, second.positions, strict=False):
                tops = ({t.name: t.logprob for t in reversed(each.top)} for each in (one, other))
                divergences.append(top_k_divergence(*tops))
                if one.written.name != other.written.name:
                    break
        own_drift = sum(divergences) / max(1, len(divergences))
        self.findings.deployment.own_drift = own_drift
        if own_drift > DEPLOYED_LIMITS.slight:
            evidence = (
                f"it differs from itself by a drift of {own_drift:.2f} when it is asked twice, so "
                "less damage than that cannot be seen."
            )
            self.findings.add("server-varies", "inconclusive", evidence, "varies")

    def _report_refusals(self, found: Measurement) -> None:
        """Say what was not measured because the server answered a request of it with an error."""
        refused = self.findings.refused | found.refused
        has_short_context = any(each.code == "context-shorter" for each in self.findings.found)
        if has_short_context and NAME in refused:
            del refused[NAME]
            self.findings.deployment.not_seen.append(f"{NAME} (its context is too short)")
        if refused:
            evidence = (
                f"it could not be measured on {join_words(list(refused))}, since it answered a "
                f"request with {next(iter(refused.values()))}."
            )
            self.findings.add("requests-failed", "inconclusive", evidence, "refused")
