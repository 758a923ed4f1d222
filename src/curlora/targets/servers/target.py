"""A `Target` that is a model on a server. It is sent the prompts that its reference reads."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from curlora.chat.chat_template import date_string
from curlora.chat.dialogue import Request
from curlora.chat.open_prompts import LONG_CONTEXT
from curlora.chat.prompts import Prompts
from curlora.config import TrainingConfig
from curlora.data.answers import without_thinking
from curlora.data.examples import TaskData
from curlora.data.texts import start_tokens
from curlora.data.tool_calls import calls_text, find_calls
from curlora.errors import InputError
from curlora.hashing import digest
from curlora.progress import Advance, ignore
from curlora.store.measurements import CUT_SHORT, Drift, Predictions
from curlora.targets.local import LocalTarget
from curlora.targets.servers.completions import Completion
from curlora.targets.servers.connection import RefusedError
from curlora.targets.servers.server import Server
from curlora.targets.servers.spelling import Spelling
from curlora.targets.target import Prompt, Reply, TokenLogprobs
from curlora.targets.top_tokens import TopTokens
from curlora.tasks.base import score_answers
from curlora.tasks.metrics import score_texts


@dataclass(frozen=True)
class HttpTarget:
    """A model behind an OpenAI-compatible API. A failed request raises, and is never a reply.

    Args:
        name: What reports and progress lines call the model.
        server: The server, and the model on it.
        reference: The model that it should equal, which scores the tokens that the server writes.
    """

    name: str
    server: Server
    reference: LocalTarget
    # Drift and the checks read the same replies. They are not kept beyond this target's life.
    _listed: dict[str, Completion] = field(default_factory=dict)

    @property
    def fingerprint(self) -> None:
        """None, so that nothing is cached: a server can change behind its URL."""

    @cached_property
    def spelling(self) -> Spelling:
        """Finds the reference's ids of the tokens that the server names."""
        return Spelling(self.reference.tokenizer.raw)

    def generate(
        self,
        prompts: Sequence[Prompt],
        *,
        max_tokens: int,
        stop: Sequence[str] = (),
        thinking: bool = False,
    ) -> list[Reply]:
        """Return the model's greedy reply to each prompt. `Target` explains the arguments."""
        requests = self.reference.requests(prompts, max_tokens, thinking)
        keys = [_key(request, max_tokens) for request in requests]
        if not (stop or thinking) and all(key in self._listed for key in keys):
            completions = [self._listed[key] for key in keys]
        else:
            completions = self.complete(requests, max_tokens, stop=stop, thinking=thinking)
        return self._replies(completions, thinking)

    def logprobs(
        self, prompts: Sequence[Prompt], continuations: Sequence[str], *, top_k: int = 0
    ) -> list[TokenLogprobs]:
        """Raise `InputError`, since OpenAI's API cannot score a text that it is given."""
        raise InputError(f"{self.name}: a server cannot score a given text.")

    def complete(
        self,
        requests: Sequence[Request],
        max_tokens: int,
        *,
        stop: Sequence[str] = (),
        thinking: bool = False,
        top_k: int = 0,
        at_once: int | None = None,
        advance: Advance = ignore,
    ) -> list[Completion]:
        """Send requests concurrently, and return the server's answers in their order.

        Args:
            requests: What to ask.
            max_tokens: The most tokens that a reply may have.
            stop: A reply also ends at any of these strings.
            thinking: Let a model that can think do so.
            top_k: How many of the likeliest tokens to list at each position.
            at_once: The most requests at a time. By default as many as suits the server.
            advance: Reports progress.
        """
        arguments = self.template_arguments(thinking)

        def ask(request: Request) -> Completion:
            return self.server.complete(request, max_tokens, stop, arguments, top_k)

        completions: list[Completion] = []
        with suppress(RefusedError), ThreadPoolExecutor(at_once or self.server.at_once) as pool:
            for completion in pool.map(ask, requests):  # an error cancels those that are waiting
                completions.append(completion)
                advance(1)
        # llama-server's slots share one context, so a request may only have failed in company.
        for request in requests[len(completions) :]:
            completions.append(ask(request))
            advance(1)
        return completions

    def template_arguments(self, thinking: bool = False) -> dict[str, Any]:
        """Return the arguments that the server's chat template needs, to render as ours does."""
        template = str(self.reference.tokenizer.pretrained.chat_template)
        given = self.reference.tokenizer.template_arguments
        arguments = {key: value for key, value in given.items() if key in template}
        if "enable_thinking" in template:
            arguments["enable_thinking"] = thinking
        if "date_string" in template:  # or the server would put in a date of its own
            arguments["date_string"] = given.get("date_string") or date_string(given)
        return arguments

    def with_top_tokens(
        self, prompts: Sequence[Prompt], max_tokens: int, advance: Advance = ignore
    ) -> tuple[list[Completion], TopTokens]:
        """Return the server's answers to some prompts, and its likeliest tokens along them."""
        requests = self.reference.requests(prompts, max_tokens)
        keys = [_key(request, max_tokens) for request in requests]
        new = {k: each for k, each in zip(keys, requests, strict=True) if k not in self._listed}
        advance(len(keys) - len(new))
        top_k = self.server.top_k
        answers = self.complete(list(new.values()), max_tokens, top_k=top_k, advance=advance)
        self._listed.update(zip(new, answers, strict=True))
        completions = [self._listed[key] for key in keys]
        return completions, self.spelling.top_tokens(requests, completions, top_k)

    def drift(self, prompts: Sequence[Prompt], max_tokens: int, advance: Advance) -> Drift:
        """Return KL(server || reference) along the server's own replies, over its listed tokens."""
        _, top = self.with_top_tokens(prompts, max_tokens, advance)
        if not any(top.last):
            return Drift(*np.zeros((4, len(prompts))))
        return top.drift_from(top.scored_by(self.reference))

    def continue_replies(self, prompt: Prompt, starts: Sequence[str], max_tokens: int) -> list[str]:
        """Return what the model writes after each of several starts of its reply to one prompt."""
        [whole] = self.reference.requests([prompt], 1, longest=LONG_CONTEXT)
        raw = self.reference.tokenizer.raw
        # A server puts BOS before a plain text, so the template's own is taken off.
        text = whole.text.removeprefix(raw.decode(start_tokens(raw), skip_special_tokens=False))
        requests = [Request(text + start, []) for start in starts]
        # One at a time, so that the server reads the long prompt once and then finds it cached.
        return [each.text for each in self.complete(requests, max_tokens, at_once=1)]

    def score(self, data: TaskData, settings: TrainingConfig, advance: Advance) -> Predictions:
        """Have the server answer a task's evaluation rows, and score what it writes."""
        task, examples = data.task, data.eval.examples
        prompts = Prompts(data, settings, self.reference.tokenizer)
        requests = list(map(prompts.request, examples))
        # A stop string ends the answer, and not the thinking before it.
        stop = [] if prompts.dialogue.may_think else task.stops
        completions = self.complete(
            requests, prompts.new_tokens, stop=stop, thinking=data.thinks, advance=advance
        )
        texts = []
        for example, reply in zip(examples, self._replies(completions, False), strict=True):
            shows_calls = reply.tool_calls and (example.makes_calls or task.metric == "tool_call")
            calls = [dict(call) for call in reply.tool_calls]
            texts.append(calls_text(calls) if shows_calls else prompts.cut_at_stop(reply.text))
        predictions = score_answers(examples, texts)
        predictions.measures[CUT_SHORT] = np.array([float(c.is_cut_off) for c in completions])
        return score_texts(task, examples, predictions)

    def _replies(self, completions: Sequence[Completion], thinking: bool) -> list[Reply]:
        """Read each answer as a `Reply`, whether or not the server parsed thinking and calls."""
        dialogue, raw = self.reference.dialogue(thinking), self.reference.tokenizer.raw
        replies = []
        for each in completions:
            text = without_thinking(each.text).strip()
            if each.tool_calls and not text:
                text = calls_text(each.tool_calls)
            tokens = raw.encode(each.reasoning + each.text, add_special_tokens=False).ids
            reasoning = (each.reasoning or dialogue.thought(each.text)) if thinking else ""
            calls = each.tool_calls or find_calls(text)
            replies.append(
                Reply(text, reasoning, calls, tokens, "length" if each.is_cut_off else "stop")
            )
        return replies


def _key(request: Request, max_tokens: int) -> str:
    return digest(request.text, max_tokens)
