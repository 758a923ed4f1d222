"""Run a causal language model: hidden states, logits, log-probabilities and generation."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from curlora.errors import InputError
from curlora.model.backbone import Backbone, Dropout
from curlora.model.log_probs import LOGITS_AT_ONCE, FrozenLogProbs, log_probs_by_slices
from curlora.model.packing import GROUPING_DEVICES, pack
from curlora.model.products import linear


class LanguageModel(Backbone):
    """A causal language model, run in two steps: tokens to hidden states, then states to logits.

    The constructor does not change the network. `loading.prepare_model` freezes and speeds up a
    network that we loaded, and `borrowing.borrow` wraps a network that a user is still training.

    Args:
        network: The Transformers model.
        tokenizer: The model's tokenizer.
        max_length: The model's context length in tokens, if there is a limit.
        packs: Whether `enable_packing` has patched the network. Otherwise batches are padded.
    """

    def __init__(
        self,
        network: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int | None = None,
        packs: bool = False,
    ) -> None:
        super().__init__(network, tokenizer, max_length, packs)
        self.vocabulary, self.width = cast(Tensor, self._output_layer.weight).shape
        self._decoder_output: Any = None
        self._has_plain_logits = self._probe_logits()

    @property
    def pad_token(self) -> int:
        """The id that batches are padded with: the end token, else the pad token, else 0.

        The paper pads with the end token, and its head reads padding. Elsewhere any id would do.
        """
        ids = (self.tokenizer.eos_token_id, self.tokenizer.pad_token_id, 0)
        return next(int(token) for token in ids if token is not None)

    def features(self, sequences: Sequence[list[int]]) -> Tensor:
        """Return the final hidden state of each sequence's last token: (sequences, width)."""
        return self.hidden(sequences)

    def token_logits(self, sequences: Sequence[list[int]], counts: Sequence[int]) -> Tensor:
        """Return the next-token logits at the last `counts` positions of each sequence."""
        return self.logits(self.hidden(sequences, counts))

    def hidden(self, sequences: Sequence[list[int]], last: Sequence[int] | None = None) -> Tensor:
        """Return final-layer hidden states.

        Args:
            sequences: Unpadded token ids.
            last: How many trailing positions to keep of each sequence. By default 1.
        Returns:
            Tensor of shape (sum(last), width).
        """
        last = last or [1] * len(sequences)
        if self._graph_forward and (states := self._graph_forward(sequences, last)) is not None:
            return states
        if self.packs:
            return self._packed(sequences, last)
        states = self.states(self.padded(sequences, max(map(len, sequences)), "right"))
        ends = zip(states, map(len, sequences), last, strict=True)
        return torch.cat([row[end - count : end] for row, end, count in ends])

    def hidden_at_padded_end(self, sequences: Sequence[list[int]], width: int, side: str) -> Tensor:
        """Pad the sequences, and return the hidden state at the last position, even if padding.

        Args:
            sequences: Unpadded token ids.
            width: The length to pad to.
            side: Where the padding goes: "left" or "right".
        Returns:
            Tensor of shape (rows, hidden size).
        """
        if self.packs and side == "right" and self.device.type in GROUPING_DEVICES:
            return self._packed(sequences, [1] * len(sequences), (self.pad_token, width))
        return self.states(self.padded(sequences, width, side))[:, -1].clone()  # frees the rest

    def _packed(
        self,
        sequences: Sequence[list[int]],
        last: Sequence[int],
        padding: tuple[int, int] | None = None,
    ) -> Tensor:
        """Run the sequences as one packed row, and return the states of their `last` positions."""
        shares = self._always_shares or not self._is_training
        # On a GPU, sharing would cost training its variable-length attention.
        shares = shares or (self.device.type in GROUPING_DEVICES and not Dropout(self.network))
        arguments, wanted = pack(sequences, last, self.device, shares, padding)
        states = self.states(arguments)[0]
        return states.index_select(0, wanted.to(states.device))

    def logits(self, hidden: Tensor) -> Tensor:
        """Return next-token logits, with any capping or scaling that the model applies.

        Args:
            hidden: Final-layer states of shape (tokens, width).
        Returns:
            Float32 tensor of shape (tokens, vocabulary).
        """
        plain = self._has_plain_logits
        logits: Tensor = self._output_layer(hidden) if plain else self._network_logits(hidden)
        return logits.float()

    def logits_through(self, weight: Tensor, bias: Tensor | None, hidden: Tensor) -> Tensor:
        """Return float32 logits from another output layer, with this model's capping or scaling.

        Args:
            weight: The weight of the other output layer, such as the base model's.
            bias: That layer's bias, if any.
            hidden: Final-layer states of shape (tokens, width).
        """
        plain = linear(hidden.to(weight), weight, bias)
        if self._has_plain_logits:
            return plain.float()
        with self._output_layer.register_forward_hook(lambda *_: plain[None]):
            return self._network_logits(
                hidden.new_zeros(1, self.width, device=self.device, dtype=self.network.dtype)
            ).float()

    def log_probs(self, sequences: Sequence[list[int]], last: Sequence[int]) -> Tensor:
        """Return the log-probabilities of the sequences' last tokens, given what precedes them.

        Args:
            sequences: Unpadded token ids.
            last: How many trailing tokens to score in each sequence.
        Returns:
            Tensor of shape (sum(last),).
        """
        hidden = self.hidden([tokens[:-1] for tokens in sequences], last)
        return self.log_probs_from(hidden, sequences, last)

    def log_probs_from(
        self, hidden: Tensor, sequences: Sequence[list[int]], last: Sequence[int]
    ) -> Tensor:
        """Return the log-probabilities of the sequences' last tokens, from known hidden states.

        The logits are computed in chunks, to limit memory.

        Args:
            hidden: The final hidden state before each scored token, of shape (sum(last), width).
            sequences: Unpadded token ids.
            last: How many trailing tokens to score in each sequence.
        Returns:
            Tensor of shape (sum(last),).
        """
        target_ids: list[int] = []
        for tokens, count in zip(sequences, last, strict=True):
            target_ids += tokens[-count:]
        targets = torch.tensor(target_ids, device=hidden.device)
        layer = self._output_layer
        is_dense = type(layer) is nn.Linear and layer.weight.device == hidden.device
        is_plain = is_dense and self._has_plain_logits
        if is_plain and not torch.is_grad_enabled():
            return log_probs_by_slices(cast(nn.Linear, layer), hidden, targets)
        size = max(32, LOGITS_AT_ONCE // self.vocabulary)
        chunks = list(zip(hidden.split(size), targets.split(size), strict=True))
        is_frozen = not any(weight.requires_grad for weight in layer.parameters())
        if is_plain and is_frozen and hidden.is_cpu:
            return torch.cat([FrozenLogProbs.apply(*chunk, layer) for chunk in chunks])  # type: ignore[no-untyped-call]
        if len(chunks) > 1 and torch.is_grad_enabled():
            return torch.cat([checkpoint(self._log_probs, *c, use_reentrant=False) for c in chunks])
        return torch.cat([self._log_probs(*chunk) for chunk in chunks])

    def _log_probs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Return each target token's log-probability, from the full logits of its hidden state."""
        logits = self.logits(hidden)
        return -cross_entropy(logits, targets.to(logits.device), reduction="none")

    @property
    def _output_layer(self) -> nn.Module:
        """The module that maps final hidden states to the vocabulary (the LM head)."""
        layer: nn.Module = self.network.get_output_embeddings()
        return layer

    def states(self, arguments: dict[str, Any], weights: dict[str, Tensor] | None = None) -> Tensor:
        """Run the network, and return its output layer's input without computing logits.

        Args:
            arguments: The arguments of the network's forward.
            weights: Tensors to use in place of the network's own, by name.
        Returns:
            Tensor of shape (rows, tokens, width).
        """
        captured = []

        def capture_input(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            """Save the output layer's input, and pass on no tokens, so no logits are computed."""
            captured.append(inputs[0])
            return inputs[0][:, :0]

        with self._output_layer.register_forward_pre_hook(capture_input):
            arguments = arguments | {"use_cache": False}
            if weights:
                torch.func.functional_call(self.network, weights, (), arguments)
            else:
                self.network(**arguments)
        if not captured:
            raise _bypassed_error()
        return captured[0][:, -arguments["input_ids"].shape[1] :]  # after any soft prompt

    def _network_logits(self, hidden: Tensor) -> Tensor:
        """Return the logits of hidden states via the network's forward, which may cap or scale."""
        calls = []

        def give_states(*_: Any) -> Tensor:
            calls.append(True)
            return hidden[None]

        with self._output_layer.register_forward_pre_hook(give_states), self._skipping_decoder():
            # Two tokens, since for one Unsloth multiplies by the output layer's weight directly.
            output = self.network(**self.padded([[0, 0]], 2, "right"), use_cache=False)
        if not calls:
            raise _bypassed_error()
        logits: Tensor = output.logits[0]
        return logits

    @contextmanager
    def _skipping_decoder(self) -> Iterator[None]:
        """Have the decoder repeat its first output inside the context, and compute nothing."""
        decoder = self.network.get_decoder()
        if self._output_layer in decoder.modules():  # Transformers found no separate decoder
            yield
            return
        forward = decoder.forward

        def first_output(*arguments: Any, **options: Any) -> Any:
            if self._decoder_output is None:
                self._decoder_output = forward(*arguments, **options)
            return self._decoder_output

        with patch.object(decoder, "forward", first_output):
            yield

    @torch.no_grad()
    def _probe_logits(self) -> bool:
        """Return whether the output layer alone gives the logits, with no capping or scaling."""
        extreme_state = torch.linspace(-100, 100, self.width, device=self.device)[None]
        extreme_state = extreme_state.to(self.network.dtype)
        from_network, plain = self._network_logits(extreme_state), self._output_layer(extreme_state)
        return torch.equal(from_network.float().cpu(), plain.float().cpu())


def _bypassed_error() -> InputError:
    return InputError(
        "The model does not call its output layer, so its predictions cannot be read. A library "
        "may have patched it. Save it, and give its folder to `curlora diff`."
    )
