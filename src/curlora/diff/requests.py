"""Send requests to one model, unless the cache already has the results."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from torch import Tensor

from curlora.data.examples import Split, batched
from curlora.data.texts import TextData
from curlora.diff.cache import (
    DRIFT,
    HIDDEN_STATES,
    PREDICTIONS,
    REPLIES,
    WEIGHT_REPORT,
    Cache,
    FileFormat,
)
from curlora.diff.check import Case
from curlora.diff.checks.long_context import RecallCheck
from curlora.diff.suite import ScoredTask, Suite
from curlora.errors import InputError
from curlora.hashing import digest
from curlora.progress import Advance, Progress
from curlora.runtime import runtime
from curlora.store.measurements import Drift, Predictions
from curlora.targets.drift import Reference, hidden_states
from curlora.targets.local import LocalTarget
from curlora.targets.servers.target import HttpTarget
from curlora.targets.target import Prompt, Reply, ReplyRequest, Target
from curlora.targets.top_k_drift import TopKReference
from curlora.targets.weights import WeightReport

_Value = TypeVar("_Value")
_PROMPTS_AT_ONCE = 200
_WEIGHTS = "weights"


@dataclass
class CachedRequests:
    """Sends a suite's requests to one model, unless the cache already has the results."""

    target: Target
    suite: Suite
    cache: Cache | None
    progress: Progress
    # Drift and one of the checks send the same request, even to a model that is never cached.
    _replies: dict[str, list[Reply]] = field(default_factory=dict)

    def recall(self, check: RecallCheck, cases: Sequence[Case]) -> list[Reply]:
        """Return the model's replies to the questions about a long document."""
        request = [check.document, [case.prompt for case in cases]]
        title = f"score {check.name}"
        return self._cached(check.name, request, REPLIES, title, 1, lambda _: self._recall(check))

    def _recall(self, check: RecallCheck) -> list[Reply]:
        if isinstance(self.target, HttpTarget):
            return check.written_replies(self.target.continue_replies)
        return check.replies(self.target)

    def replies_so_far(self) -> Iterator[Reply]:
        """Yield every reply that the model has generated for these requests."""
        for replies in self._replies.values():
            yield from replies

    def inspect_weights(self) -> WeightReport:
        """Return a report on the model's weights."""
        target = self._local(_WEIGHTS)
        title = "read the weights"
        return self._cached(
            _WEIGHTS, _WEIGHTS, WEIGHT_REPORT, title, 1, lambda _: target.inspect_weights()
        )

    def sample(self, name: str, prompts: Sequence[Prompt], max_tokens: int) -> list[Reply]:
        """Return a sampled reply to each of some prompts of the part `name`."""
        target = self._local(name)
        request = ["samples", _digest_of(prompts), max_tokens]
        return self._cached(
            name, request, REPLIES, "sample", 1, lambda _: target.sample(prompts, max_tokens)
        )

    def score_task(self, task: ScoredTask, is_base: bool) -> Predictions:
        """Score a benchmark or a user's task. The base model also checks that its rows fit."""
        target = self.target if isinstance(self.target, HttpTarget) else self._local(task.name)
        data = task.data
        if is_base:
            for notice in self._local(task.name).validate(data, task.settings):
                self.progress.say(notice)
        request = [
            data.eval.digest,
            [(row.id, row.group) for row in data.eval.examples],
            data.task.spec.load().scoring_identity(data),
            task.settings.model_dump(mode="json"),
            data.thinks,
        ]

        def score(advance: Advance) -> Predictions:
            return target.score(data, task.settings, advance)

        title = f"score {task.name}"
        return self._cached(task.name, request, PREDICTIONS, title, len(data.eval), score)

    def drift(self, name: str, reference: Reference | TopKReference) -> Drift:
        """Measure how far the model is from the base, on the prompts or on one text."""
        if isinstance(reference, TopKReference):
            return reference.measure(self.target)
        target = self._local(name)

        sampling = target.serving.settings.sampling

        def compare(advance: Advance) -> Drift:
            with target.learner() as learner:
                return reference.measure(learner.language_model, advance, sampling)

        request = ["drift", reference.sequences, reference.last]
        return self._cached(name, request, DRIFT, f"drift on {name}", len(reference.last), compare)

    def record_answers(
        self, name: str, prompts: list[Prompt], max_tokens: int
    ) -> Reference | TopKReference:
        """Record the base model's next-token distributions along its own answers to prompts."""
        replies = self.generate(name, f"answer the {name}", ReplyRequest(prompts, max_tokens))
        if not isinstance(self.target, LocalTarget):
            return TopKReference.of(self.target, prompts, [reply.text for reply in replies])
        sequences, last = [], []
        for question, reply in zip(self.target.encode(prompts, max_tokens), replies, strict=True):
            if reply.finish_reason == "stop":  # the choice to end the answer is measured too
                sequences.append([*question, *reply.tokens])
                last.append(len(reply.tokens) + 1)
            else:
                sequences.append([*question, *reply.tokens[:-1]])
                last.append(len(reply.tokens))
        return self._record(name, sequences, last)

    def record_text(self, text: TextData) -> Reference:
        """Record the base model's next-token distributions on each window of a fixed text."""
        windows = list(self._local(text.name).tokenizer.windows(text))
        sequences = [window.tokens[:-1] for window in windows]
        return self._record(text.name, sequences, [window.scored for window in windows])

    def _record(self, name: str, sequences: list[list[int]], last: list[int]) -> Reference:
        """Return a `Reference` of the base model at the `last` positions of each sequence."""
        target = self._local(name)

        def read(advance: Advance) -> Tensor:
            with target.learner() as learner:
                return hidden_states(learner.language_model, sequences, last, advance)

        request = ["hidden states", sequences, last]
        hidden = self._cached(name, request, HIDDEN_STATES, f"read {name}", len(last), read)
        with target.learner() as learner:
            return Reference.of(learner.language_model, sequences, last, hidden)

    def generate(self, name: str, title: str, request: ReplyRequest) -> list[Reply]:
        """Return the model's greedy replies, reusing those of an identical request."""
        prompts, max_tokens, stop, thinking = request

        def generate(advance: Advance) -> list[Reply]:
            replies = []
            for batch in batched(prompts, _PROMPTS_AT_ONCE * runtime().world_size):
                replies += self.target.generate(
                    batch, max_tokens=max_tokens, stop=stop, thinking=thinking
                )
                advance(len(batch))
            return replies

        if not prompts:
            return []
        key = _key_of(request)
        if key not in self._replies:
            self._replies[key] = self._cached(name, key, REPLIES, title, len(prompts), generate)
        return self._replies[key]

    def has_replies(self, name: str, request: ReplyRequest) -> bool:
        """Return whether `generate` has the replies to a request of the part `name` already."""
        key = _key_of(request)
        if key not in self._replies and self.cache and self.target.fingerprint:
            is_shared = name in self.suite.built_in
            stored = self.cache.find(digest(self.target.fingerprint, key), is_shared, REPLIES)
            if stored is not None:
                self._replies[key] = stored
        return key in self._replies or not request.prompts

    def keep_replies(self, name: str, request: ReplyRequest, replies: list[Reply]) -> None:
        """Store the replies that the model gave to a request of the part `name` in a batch."""
        key = _key_of(request)
        self._replies[key] = self._cached(name, key, REPLIES, name, 1, lambda _: replies)

    def _cached(
        self,
        name: str,
        request: object,
        kind: FileFormat[_Value],
        title: str,
        total: int,
        compute: Callable[[Advance], _Value],
    ) -> _Value:
        """Return the cached result of a request, or compute it under a progress bar."""

        def compute_with_bar() -> _Value:
            with self.progress.activity(f"{self.target.name}: {title}", total) as advance:
                return compute(advance)

        if self.cache is None or self.target.fingerprint is None:
            return compute_with_bar()
        key = digest(self.target.fingerprint, request)
        is_shared = kind is WEIGHT_REPORT or name in self.suite.built_in
        return self.cache.fetch(key, is_shared, kind, compute_with_bar)

    def _local(self, name: str) -> LocalTarget:
        """Return the target, or raise `InputError` about the part `name` if it is not local."""
        if not isinstance(self.target, LocalTarget):
            raise InputError(f"{name}: can only be measured on a model that runs in this process.")
        return self.target


def _key_of(request: ReplyRequest) -> str:
    prompts, max_tokens, stop, thinking = request
    return digest("replies", _digest_of(prompts), max_tokens, list(stop), thinking)


def _digest_of(prompts: Sequence[Prompt]) -> str:
    return Split([prompt.as_example(0, "") for prompt in prompts]).digest
