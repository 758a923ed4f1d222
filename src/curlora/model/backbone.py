"""What training and scoring need of any model, be it a language model or an encoder."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from curlora.data.tokenization import plain_text_tokenizer

GraphForward = Callable[[Sequence[list[int]], Sequence[int]], Tensor | None]

_PROBABILITY = re.compile("dropout|pdrop|layerdrop|jitter")


class Backbone(ABC):
    """A network that turns a row of tokens into features for a head, and predicts tokens.

    Args:
        network: The Transformers model. An adapter may be put into any of its layers.
        tokenizer: Its tokenizer.
        max_length: The most tokens that it reads at once, if there is a limit.
        packs: Whether a batch's rows are joined into one sequence. Otherwise they are padded.
    """

    vocabulary: int
    width: int

    def __init__(
        self,
        network: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int | None = None,
        packs: bool = False,
    ) -> None:
        self.network, self.tokenizer = network, tokenizer
        self.max_length, self.packs = max_length, packs
        self._dropout = Dropout(network)
        self._is_training = self._always_shares = False
        self._graph_forward: GraphForward | None = None

    @abstractmethod
    def features(self, sequences: Sequence[list[int]]) -> Tensor:
        """Return what a head reads of each unpadded sequence, with shape (sequences, width)."""

    @abstractmethod
    def token_logits(self, sequences: Sequence[list[int]], counts: Sequence[int]) -> Tensor:
        """Predict tokens as in pretraining: those after the last positions, or masked ones.

        Args:
            sequences: Unpadded token ids.
            counts: How many tokens to predict in each.
        Returns:
            Float32 tensor of shape (sum(counts), vocabulary).
        """

    @abstractmethod
    def log_probs(self, sequences: Sequence[list[int]], counts: Sequence[int], /) -> Tensor:
        """Return the log-probabilities of `counts` of each sequence's own tokens, in one row."""

    @property
    @abstractmethod
    def pad_token(self) -> int:
        """The token that fills up a batch."""

    @cached_property
    def raw_tokenizer(self) -> Tokenizer:
        """The tokenizer's backend, set to read a special token's spelling as ordinary text."""
        return plain_text_tokenizer(self.tokenizer.backend_tokenizer)

    @property
    def device(self) -> torch.device:
        return torch.device(self.network.device)

    @contextmanager
    def training(self, *, dropout: bool) -> Iterator[None]:
        """Put the network in training mode inside the context, with or without its dropout."""
        with self._mode(training=True), nullcontext() if dropout else self._dropout.off():
            yield

    @contextmanager
    def eval_mode(self) -> Iterator[None]:
        """Turn off dropout and gradients inside the context."""
        with self._mode(training=False), torch.no_grad():
            yield

    @contextmanager
    def sharing_starts(self) -> Iterator[None]:
        """Compute a start that sequences share, and its dropout, only once even in training."""
        before, self._always_shares = self._always_shares, True
        try:
            yield
        finally:
            self._always_shares = before

    @contextmanager
    def use_graph_forward(self, forward: GraphForward | None) -> Iterator[None]:
        """Route packed batches through CUDA graphs, except where those return None."""
        self._graph_forward = forward
        try:
            yield
        finally:
            self._graph_forward = None

    def padded(self, sequences: Sequence[list[int]], width: int, side: str) -> dict[str, Tensor]:
        """Return `input_ids` and `attention_mask`, padded on one `side` to (rows, `width`)."""
        ids = torch.full((len(sequences), width), self.pad_token)
        mask = torch.zeros_like(ids)
        for row, tokens in enumerate(sequences):
            span = slice(len(tokens)) if side == "right" else slice(width - len(tokens), width)
            ids[row, span], mask[row, span] = torch.tensor(tokens), 1
        return {"input_ids": ids.to(self.device), "attention_mask": mask.to(self.device)}

    @contextmanager
    def _mode(self, *, training: bool) -> Iterator[None]:
        before, self._is_training = self._is_training, training
        self.network.train(training)
        try:
            yield
        finally:
            self._is_training = before
            self.network.train(before)


class Dropout:
    """Switches a network's dropout off without `.eval()`, which also stops gradient checkpointing.

    An adapter that is added to the network later keeps its own dropout.
    """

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

    def __bool__(self) -> bool:
        """Whether the network had any dropout when this was made."""
        return bool(self._places)

    @contextmanager
    def off(self) -> Iterator[None]:
        for holder, name, _ in self._places:
            setattr(holder, name, 0.0)
        try:
            yield
        finally:
            for holder, name, value in self._places:
                setattr(holder, name, value)
