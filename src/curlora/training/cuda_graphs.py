"""A training step's passes through the network, recorded once for each size and then replayed.

A GPU finishes a small batch's kernels faster than Python can launch them. A CUDA graph launches
them all at once, but only for fixed shapes, so a filler row rounds each packed batch up.
"""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from curlora.model.language_model import LanguageModel
from curlora.model.packing import RowBounds, supports_varlen
from curlora.model.tensors import Tensors

# Beyond either, arithmetic outweighs the launches, and filler would only add to it.
_MOST_TOKENS = 4096
_MOST_TOKENS_TIMES_WEIGHTS = 1e13


class Shape(NamedTuple):
    tokens: int
    width: int
    """No row is longer."""
    rows: int


@dataclass(frozen=True, eq=False)
class FilledBatch:
    shape: Shape
    values: Tensor
    """The tokens, their positions and the rows' bounds, end to end, so that one copy moves them."""
    wanted: Tensor

    @classmethod
    def of(cls, sequences: Sequence[list[int]], last: Sequence[int]) -> "FilledBatch":
        lengths = [len(tokens) for tokens in sequences]
        ends = np.cumsum(lengths)
        real = int(ends[-1])
        step = max(64, 1 << real.bit_length() >> 4)  # at most an eighth, from 512 tokens on
        filler = np.zeros(step - real % step, dtype=np.int64)
        width = max(128, step, 1 << (max(lengths) - 1).bit_length())
        shape = Shape(real + len(filler), width, len(sequences) + 1)
        positions = map(np.arange, lengths)
        values: list[Any] = [*sequences, filler, *positions, filler, [0, *ends, shape.tokens]]
        wanted = [np.arange(end - count, end) for end, count in zip(ends, last, strict=True)]
        return cls(shape, *(torch.from_numpy(np.concatenate(v)) for v in (values, wanted)))


def model_arguments(shape: Shape, values: Tensor) -> dict[str, Any]:
    tokens, positions, bounds = values.split([shape.tokens, shape.tokens, shape.rows + 1])
    return {
        "input_ids": tokens[None],
        "position_ids": positions[None],
        "attention_mask": values.new_ones(1, 1, 1, 1, dtype=torch.bool),  # as `pack` explains
        "packing": RowBounds(bounds.int(), shape.width),
    }


@dataclass
class _Memory:
    """All of a stage's graphs work in the same memory, which holds one batch's activations.

    Destroying a graph frees its stream's cuBLAS workspace, so they are only ever dropped together.
    """

    stream: torch.cuda.Stream = field(default_factory=torch.cuda.Stream)
    pool: Any = field(default_factory=torch.cuda.graph_pool_handle)
    holds: FilledBatch | None = None

    @contextmanager
    def capturing(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        collects = gc.isenabled()
        gc.disable()  # collecting an old graph now would spoil the capture
        try:
            with torch.cuda.graph(graph, self.pool, self.stream, "thread_local"):
                yield
        finally:
            if collects:
                gc.enable()


class _Recording:
    def __init__(
        self, model: LanguageModel, weights: Tensors, batch: FilledBatch, memory: _Memory
    ) -> None:
        self._memory, memory.holds = memory, None
        self._values = batch.values.to(model.device)
        # Aliases see every update, and keep the recording apart from any live autograd graph.
        aliases = {name: weight.detach().requires_grad_() for name, weight in weights.items()}

        def forward() -> Tensor:
            return model.states(model_arguments(batch.shape, self._values), aliases)[0]

        def backward(states: Tensor, slopes: Tensor) -> Sequence[Tensor | None]:
            return torch.autograd.grad(states, [*aliases.values()], slopes, allow_unused=True)

        self._slopes = self._values.new_zeros(
            batch.shape.tokens, model.width, dtype=model.network.dtype
        )
        with _rehearsing(memory.stream):
            is_used = [found is not None for found in backward(forward(), self._slopes)]
        self.weights = [w for w, used in zip(weights.values(), is_used, strict=True) if used]

        self._forward, self._backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        with memory.capturing(self._forward):
            states = forward()
        with memory.capturing(self._backward):
            gradients = backward(states, self._slopes)
            self._gradients = torch.cat([g.flatten() for g in gradients if g is not None])
        self._states = states.detach()

    def forward(self, batch: FilledBatch) -> Tensor:
        self._values.copy_(batch.values, non_blocking=True)
        self._forward.replay()
        self._memory.holds = batch
        return self._states.clone()

    def backward(self, batch: FilledBatch, slopes: Tensor) -> list[Tensor]:
        if self._memory.holds is not batch:  # a strategy has gone back through this batch already
            self.forward(batch)
        self._slopes.copy_(slopes)
        self._backward.replay()
        self._memory.holds = None
        parts = self._gradients.clone().split([weight.numel() for weight in self.weights])
        return [part.view_as(weight) for part, weight in zip(parts, self.weights, strict=True)]


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, recording: _Recording, batch: FilledBatch, *_: Tensor) -> Tensor:
        context.recording, context.batch = recording, batch
        return recording.forward(batch)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, *slopes: Tensor) -> Any:
        return None, None, *context.recording.backward(context.batch, slopes[0])


class CudaGraphs:
    """For one stage, in which `weights` are all that changes in the network."""

    def __init__(self, model: LanguageModel, weights: Tensors) -> None:
        self._model, self._weights = model, weights
        self._recordings: dict[Shape, _Recording] = {}
        with torch.cuda.device(model.device):
            self._memory = _Memory()
        self._addresses: list[int] = []
        size = sum(weight.numel() for weight in model.network.parameters())
        self._most_tokens = min(_MOST_TOKENS, _MOST_TOKENS_TIMES_WEIGHTS / size)

    @staticmethod
    def suit(model: LanguageModel) -> bool:
        """Whether the network is a fixed sequence of kernels on one GPU."""
        network = model.network
        if not (model.packs and supports_varlen(network)):
            return False
        is_quantised = getattr(network, "is_quantized", False)
        return not is_quantised and not any(
            getattr(module, "gradient_checkpointing", False) or hasattr(module, "_hf_hook")
            for module in network.modules()
        )

    def hidden(self, sequences: Sequence[list[int]], last: Sequence[int]) -> Tensor | None:
        """As `LanguageModel.hidden`, or None if this batch is better computed as usual."""
        if sum(map(len, sequences)) > self._most_tokens:
            return None
        batch = FilledBatch.of(sequences, last)
        with torch.cuda.device(self._model.device):
            recording = self._recording(batch)
            if recording is None:
                return None
            states: Tensor = _Replay.apply(recording, batch, *recording.weights)  # type: ignore[no-untyped-call]
        return states[batch.wanted.to(states.device, non_blocking=True)]

    def _recording(self, batch: FilledBatch) -> _Recording | None:
        addresses = [weight.data_ptr() for weight in self._weights.values()]
        if addresses != self._addresses:  # a strategy may assign to a weight's `data`
            self._addresses, self._recordings, self._memory = addresses, {}, _Memory()
        if batch.shape not in self._recordings:
            try:
                recording = _Recording(self._model, self._weights, batch, self._memory)
            except RuntimeError as error:
                if "synchronizing" not in str(error):
                    raise
                self._most_tokens = 0
                return None
            self._recordings[batch.shape] = recording
        return self._recordings[batch.shape]


@contextmanager
def _rehearsing(stream: torch.cuda.Stream) -> Iterator[None]:
    """Raises if the network reads a value from the GPU: what it did next could not be replayed."""
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
        stream.synchronize()
