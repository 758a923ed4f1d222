"""Generate for several requests in one batch, which a new request may join between two steps.

A step reads all the weights however few rows it has. So the rows that are left of one request are
best run together with those of others.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from curlora.data.tokenization import common_prefix_length
from curlora.model.key_values import JoinedCaches, KVCache
from curlora.model.language_model import LanguageModel
from curlora.model.memory import cache_positions
from curlora.model.packing import GROUPING_DEVICES, pack, packed_arguments
from curlora.model.tensors import require_finite

ATTENTION_KERNELS = [
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
    SDPBackend.OVERRIDEABLE,
]
"""All but cuDNN's, which builds a plan for each new shape. Each step of generation has one."""
_LARGEST_SHARE = 0.75  # of the cache for one group, so that others can run beside it


@dataclass(eq=False)
class Generation:
    """A request to continue some prompts. `generate` explains the arguments."""

    prompts: Sequence[list[int]]
    max_new_tokens: int
    end_tokens: Collection[int]
    stop_strings: Sequence[str] = ()
    outputs: list[list[int]] = field(init=False)
    """Each prompt's new tokens so far, without an end token."""

    def __post_init__(self) -> None:
        self.outputs = [[] for _ in self.prompts]


@dataclass(eq=False)
class _Group:
    """Rows of one request that start together, and share a key-value cache.

    The cache holds the first `shared` tokens of their prompts only once.
    """

    request: Generation
    rows: list[int]
    shared: int
    cache: KVCache = field(init=False)

    @property
    def most_positions(self) -> int:
        """How many positions its cache will need if none of its rows ends early."""
        longest = max(len(self.request.prompts[row]) for row in self.rows)
        return self.shared + len(self.rows) * (longest - self.shared + self.request.max_new_tokens)


class ContinuousBatch:
    """Generates with a key-value cache of bounded size. Rows wait until there is room for them.

    Args:
        model: A model that packs its batches.
        is_sampled: Sample each token from the full distribution, using torch's global random state.
    """

    def __init__(self, model: LanguageModel, is_sampled: bool = False) -> None:
        self._model = model
        self._is_sampled = is_sampled
        self._room = cache_positions(model.network)
        self._requests: list[Generation] = []
        self._waiting: list[_Group] = []
        self._running: list[_Group] = []

    def add(self, request: Generation) -> None:
        """Queue a request. Those with the longest replies start first, as they end last."""
        self._requests.append(request)
        self._waiting += self._groups_of(request)
        self._waiting.sort(key=lambda group: -group.request.max_new_tokens)

    def finish_one(self) -> Generation:
        """Generate until one of the requests is complete, and return that request."""
        with self._model.eval_mode(), sdpa_kernel(ATTENTION_KERNELS):
            while True:
                unfinished = {group.request for group in (*self._waiting, *self._running)}
                for request in self._requests:
                    if request not in unfinished:
                        self._requests.remove(request)
                        return request
                if self._has_room_for_next():
                    self._start(self._waiting.pop(0))
                else:
                    self._step()

    def _groups_of(self, request: Generation) -> Iterator[_Group]:
        """Yield a request's rows in one group if that fits, or else in groups of similar length."""
        limit = _LARGEST_SHARE * self._room
        prompts = request.prompts
        shared = 0
        # On a GPU, the extra operations for a shared prefix would cost more than they save.
        if len(prompts) > 1 and self._model.device.type in GROUPING_DEVICES:
            shared = common_prefix_length(min(prompts), max(prompts))
        group = _Group(request, list(range(len(prompts))), shared)
        if group.rows and group.most_positions > limit:
            rows = sorted(group.rows, key=lambda row: len(prompts[row]))
            group = _Group(request, rows[:1], shared)
            for row in rows[1:]:
                if _Group(request, [*group.rows, row], shared).most_positions > limit:
                    yield group
                    group = _Group(request, [], shared)
                group.rows.append(row)
        if group.rows:
            yield group

    def _has_room_for_next(self) -> bool:
        """Return whether a group is waiting, and its cache would fit beside those that run."""
        if not (self._waiting and self._running):
            return bool(self._waiting)
        held = sum(max(group.cache.size, group.most_positions) for group in self._running)
        return held + self._waiting[0].most_positions <= self._room

    def _start(self, group: _Group) -> None:
        """Read a group's prompts in one packed pass, in which a shared prefix is computed once."""
        model = self._model
        prompts = [group.request.prompts[row] for row in group.rows]
        arguments, wanted = pack(prompts, [1] * len(prompts), model.device, share=True)
        lengths = list(map(len, prompts))
        slots = arguments["packing"].slots
        group.cache = KVCache(slots, lengths, group.request.max_new_tokens, group.shared)
        states = model.states(arguments | {"key_values": group.cache})[0]
        hidden = require_finite(states[wanted.to(states.device)], "the hidden states")
        self._running.append(group)
        self._write([group], hidden)

    def _step(self) -> None:
        """Give each running row one more token."""
        model, groups = self._model, list(self._running)
        last = [group.request.outputs[row][-1] for group in groups for row in group.rows]
        caches = JoinedCaches([group.cache for group in groups])
        arguments = packed_arguments(torch.tensor(last, device=model.device), caches.positions)
        self._write(groups, model.states(arguments | {"key_values": caches})[0])

    def _write(self, groups: list[_Group], hidden: Tensor) -> None:
        """Choose the next token of each row of some groups, and drop the rows that are finished."""
        logits = self._model.logits(hidden)
        tokens = iter((_sample(logits) if self._is_sampled else logits.argmax(1)).tolist())
        for group in groups:
            going = [
                index
                for index, row in enumerate(group.rows)
                if self._append(group.request, row, next(tokens))
            ]
            if going:
                group.rows = [group.rows[index] for index in group.cache.advance(going)]
            else:
                self._running.remove(group)

    def _append(self, request: Generation, row: int, token: int) -> bool:
        """Add a token to a row's output, unless it is an end token. Return whether to go on."""
        if token in request.end_tokens:
            return False
        output = request.outputs[row]
        output.append(token)
        if request.stop_strings:
            tail = max(len(stop.encode()) + 1 for stop in request.stop_strings)
            text = self._model.raw_tokenizer.decode(output[-tail:], False)
            if any(stop in text for stop in request.stop_strings):
                return False
        return len(output) < request.max_new_tokens


def _sample(logits: Tensor) -> Tensor:
    """Draw one token for each row of logits, from the whole distribution."""
    # `multinomial` draws a random number for every token in the vocabulary, which on a CPU takes
    # longer than a small model's forward pass. This draws one for each row.
    cumulative = logits.softmax(1).cumsum(1)
    drawn = torch.rand(len(logits), 1, device=logits.device) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, drawn, right=True)[:, 0].clamp(max=logits.shape[1] - 1)
