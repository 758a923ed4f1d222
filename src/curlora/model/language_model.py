"""A causal language model as two functions: tokens to hidden states, and those to logits."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import takewhile
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear
from torch.utils.checkpoint import checkpoint
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from curlora.data.tokenization import literal
from curlora.model.packing import enable_packing, pack

Shortcut = Callable[[Sequence[list[int]], Sequence[int]], Tensor | None]

_LOGITS_AT_ONCE = 1 << 23


class LanguageModel:
    def __init__(
        self,
        network: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int | None = None,
    ) -> None:
        self.max_length = max_length
        self.network = network.eval().requires_grad_(False)
        self.tokenizer = tokenizer
        self.raw_tokenizer = literal(tokenizer.backend_tokenizer)
        self.packs = enable_packing(network)
        self._dropout = Dropout(network)
        self._is_training = False
        self._shortcut: Shortcut | None = None
        self.vocabulary, self.width = self._output_layer.get_parameter("weight").shape
        self._has_plain_logits = self._probe_logits()

    @property
    def device(self) -> torch.device:
        return torch.device(self.network.device)

    @property
    def pad_token(self) -> int:
        """Any id would do where padding is masked. The paper reads padding, and uses EOS."""
        ids = (self.tokenizer.eos_token_id, self.tokenizer.pad_token_id, 0)
        return next(int(token) for token in ids if token is not None)

    @contextmanager
    def training(self, *, dropout: bool) -> Iterator[None]:
        with self._mode(training=True), nullcontext() if dropout else self._dropout.off():
            yield

    @contextmanager
    def eval_mode(self) -> Iterator[None]:
        with self._mode(training=False), torch.no_grad():
            yield

    @contextmanager
    def use_graph_forward(self, shortcut: Shortcut | None) -> Iterator[None]:
        """Offer the work of `hidden` to `shortcut` first."""
        self._shortcut = shortcut
        try:
            yield
        finally:
            self._shortcut = None

    def hidden(self, sequences: Sequence[list[int]], last: Sequence[int] | None = None) -> Tensor:
        """The final states of the `last` tokens (one by default) of each sequence, end to end."""
        last = last or [1] * len(sequences)
        if self._shortcut and (states := self._shortcut(sequences, last)) is not None:
            return states
        if self.packs:
            arguments, wanted = pack(sequences, last, self.device, not self._is_training)
            states = self.states(arguments)[0]
            return states[wanted.to(states.device)]
        states = self.states(self.padded(sequences, max(map(len, sequences)), "right"))
        ends = zip(states, map(len, sequences), last, strict=True)
        return torch.cat([row[end - count : end] for row, end, count in ends])

    def hidden_at_padded_end(self, sequences: Sequence[list[int]], width: int, side: str) -> Tensor:
        """The state at the last position of a padded batch, be that a token or padding."""
        return self.states(self.padded(sequences, width, side))[:, -1]

    def padded(self, sequences: Sequence[list[int]], width: int, side: str) -> dict[str, Tensor]:
        ids = torch.full((len(sequences), width), self.pad_token)
        mask = torch.zeros_like(ids)
        for row, tokens in enumerate(sequences):
            span = slice(len(tokens)) if side == "right" else slice(width - len(tokens), width)
            ids[row, span], mask[row, span] = torch.tensor(tokens), 1
        return {"input_ids": ids.to(self.device), "attention_mask": mask.to(self.device)}

    def logits(self, hidden: Tensor) -> Tensor:
        """(tokens, width) to (tokens, vocabulary), in float32."""
        plain = self._has_plain_logits
        logits: Tensor = self._output_layer(hidden) if plain else self._own_logits(hidden)
        return logits.float()

    def log_probs(self, sequences: Sequence[list[int]], last: Sequence[int]) -> Tensor:
        """The log-probability of the `last` tokens of each sequence, end to end."""
        hidden = self.hidden([tokens[:-1] for tokens in sequences], last)
        return self.log_probs_from(hidden, sequences, last)

    def log_probs_from(
        self, hidden: Tensor, sequences: Sequence[list[int]], last: Sequence[int]
    ) -> Tensor:
        """As `log_probs`, given the state before each of those tokens."""
        ends = [t for tokens, n in zip(sequences, last, strict=True) for t in tokens[-n:]]
        targets, layer = torch.tensor(ends, device=hidden.device), self._output_layer
        is_at_hand = type(layer) is nn.Linear and layer.weight.device == hidden.device
        if is_at_hand and self._has_plain_logits and not torch.is_grad_enabled():
            return _log_probs_by_slices(cast(nn.Linear, layer), hidden, targets)
        size = max(32, _LOGITS_AT_ONCE // self.vocabulary)
        chunks = list(zip(hidden.split(size), targets.split(size), strict=True))
        if len(chunks) > 1 and torch.is_grad_enabled():
            return torch.cat([checkpoint(self._log_probs, *c, use_reentrant=False) for c in chunks])
        return torch.cat([self._log_probs(*chunk) for chunk in chunks])

    def _log_probs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        logits = self.logits(hidden)
        return -cross_entropy(logits, targets.to(logits.device), reduction="none")

    @property
    def _output_layer(self) -> nn.Module:
        layer: nn.Module = self.network.get_output_embeddings()
        return layer

    def states(self, arguments: dict[str, Any], weights: dict[str, Tensor] | None = None) -> Tensor:
        """Run the model, with any `weights` for its own, and take its output layer's input."""
        taken = []

        def take(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            taken.append(inputs[0])
            return inputs[0][:, :0]

        with self._output_layer.register_forward_pre_hook(take):
            arguments = arguments | {"use_cache": False}
            if weights:
                torch.func.functional_call(self.network, weights, (), arguments)
            else:
                self.network(**arguments)
        return taken[0]

    def _own_logits(self, hidden: Tensor) -> Tensor:
        """Logits by the model's own forward, for those that cap or scale them."""
        with self._output_layer.register_forward_pre_hook(lambda *_: hidden[None]):
            output = self.network(**self.padded([[0]], 1, "right"), use_cache=False)
        logits: Tensor = output.logits[0]
        return logits

    @torch.no_grad()
    def _probe_logits(self) -> bool:
        loud = torch.linspace(-100, 100, self.width, device=self.device)[None]
        loud = loud.to(self.network.dtype)
        own, plain = self._own_logits(loud), self._output_layer(loud)
        return torch.equal(own.float().cpu(), plain.float().cpu())

    @contextmanager
    def _mode(self, *, training: bool) -> Iterator[None]:
        before, self._is_training = self._is_training, training
        self.network.train(training)
        try:
            yield
        finally:
            self._is_training = before
            self.network.train(before)


def _log_probs_by_slices(layer: nn.Linear, hidden: Tensor, targets: Tensor) -> Tensor:
    """A slice of the vocabulary at a time, for all tokens: the weight is read only once."""
    # Small enough to stay in the cache, and a power of two: a CPU multiplies aligned rows faster.
    size = max(1, _LOGITS_AT_ONCE // 4 >> (len(hidden) - 1).bit_length())
    totals, chosen = [], hidden.new_zeros(len(hidden), dtype=torch.float32)
    for start in range(0, layer.out_features, size):
        bias = None if layer.bias is None else layer.bias[start : start + size]
        logits = linear(hidden, layer.weight[start : start + size], bias).float()
        columns = (targets - start).clamp(0, logits.shape[1] - 1)
        picked = logits.gather(1, columns[:, None])[:, 0]
        chosen = torch.where(columns + start == targets, picked, chosen)
        totals.append(logits.logsumexp(1))
    return chosen - torch.stack(totals).logsumexp(0)


_PROBABILITY = re.compile("dropout|pdrop|layerdrop|jitter")


class Dropout:
    """The dropout that a network has now. An adapter that is added later keeps its own."""

    def __init__(self, network: nn.Module) -> None:
        # Some models keep a probability as a plain attribute, or read it from their configuration.
        self._places = [
            (holder, name, value)
            for holder in (*network.modules(), network.config)
            for name, value in vars(holder).items()
            if isinstance(value, float)
            and value > 0
            and (_PROBABILITY.search(name) or (name == "p" and isinstance(holder, nn.Dropout)))
        ]

    @contextmanager
    def off(self) -> Iterator[None]:
        for holder, name, _ in self._places:
            setattr(holder, name, 0.0)
        try:
            yield
        finally:
            for holder, name, value in self._places:
                setattr(holder, name, value)


def generate(
    model: LanguageModel,
    prompts: Sequence[list[int]],
    max_new_tokens: int,
    end_tokens: Collection[int],
    **decoding: Any,
) -> list[list[int]]:
    """Each prompt's new tokens before the first of `end_tokens`; greedy, but for `decoding`."""
    width = max(map(len, prompts))
    config = GenerationConfig(
        **{"do_sample": False, "use_cache": True} | decoding,
        max_new_tokens=max_new_tokens,
        eos_token_id=sorted(end_tokens) or None,
        pad_token_id=model.pad_token,
    )
    network: Any = model.network
    # Whatever `config` leaves unset would be taken from generation_config.json.
    own, network.generation_config = network.generation_config, GenerationConfig()
    try:
        with model.eval_mode():
            output = network.generate(
                **model.padded(prompts, width, "left"),
                generation_config=config,
                tokenizer=model.tokenizer,
            )
    finally:
        network.generation_config = own
    rows = output[:, width:].tolist()
    return [list(takewhile(lambda token: token not in end_tokens, row)) for row in rows]
