"""Lay a batch out as one packed row of n tokens, so that no work is spent on padding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from curlora.data.tokenization import common_prefix_length

GROUPING_DEVICES = ("cpu",)
"""The devices on which many small attention calls are faster than one padded call."""
_GROUP_TOKENS = 48
_LEAST_SHARED = 0.04  # of a batch's tokens; gathering the keys costs more than fewer would save


class Groups:
    """Splits a packed row into groups that each take one attention call.

    A group is one long sequence, or several short ones under a mask.

    Args:
        sequences: Each sequence's indices in the packed row, in the order of packing.
        positions: (n,). Each packed token's position in its sequence.
        is_padding: (n,). No token attends to these.
    """

    def __init__(
        self, sequences: list[np.ndarray], positions: np.ndarray, is_padding: np.ndarray
    ) -> None:
        self._positions, self._is_padding = positions, is_padding
        self._members: list[list[np.ndarray]] = []
        self._masks: dict[int | None, list[Tensor | None]] = {}
        bounds = [0]
        for slots in (slots for slots in sequences if slots[-1] >= bounds[-1]):
            if not self._members or slots[-1] - bounds[-2] >= _GROUP_TOKENS:
                self._members.append([])
                bounds.append(0)
            self._members[-1].append(slots)
            bounds[-1] = int(slots[-1]) + 1
        self._keys = [np.unique(np.concatenate(members)) for members in self._members]
        self.query_counts = [end - start for start, end in pairwise(bounds)]
        self.key_counts = list(map(len, self._keys))
        is_own = self.key_counts == self.query_counts
        self.keys = None if is_own else torch.from_numpy(np.concatenate(self._keys))
        """The tokens that each group attends to, in turn. None if they are just its own."""

    def masks(self, window: int | None) -> list[Tensor | None]:
        """Return each group's (queries, keys) mask, or None where it is the plain causal one."""
        if window not in self._masks:
            groups = zip(self._members, self._keys, self.query_counts, strict=True)
            self._masks[window] = [self._mask(*group, window or np.inf) for group in groups]
        return self._masks[window]

    def _mask(
        self, members: list[np.ndarray], keys: np.ndarray, queries: int, window: float
    ) -> Tensor | None:
        positions, is_padding = self._positions[keys], self._is_padding[keys]
        if len(members) == 1 and queries == len(keys) <= window and not is_padding.any():
            return None
        holds = np.array([np.isin(keys, slots) for slots in members])
        back = positions[-queries:, None] - positions
        is_seen = holds[holds[:, -queries:].argmax(0)] & (back >= 0) & (back < window)
        return torch.from_numpy(is_seen & ~is_padding)


@dataclass(frozen=True)
class Packing:
    """Maps the n tokens of a packed row to a right-padded batch of shape (rows, width).

    Args:
        slots: (rows, width). The index in the packed row of the token at each batch position.
            Padding positions repeat a token, and no real token attends to them.
        real: (n,). The index of each packed token in the flattened batch.
        shares: Whether any sequences share a prefix.
        bounds: (rows + 1,). Each sequence's offset, then n. Valid only if none do.
        wanted: The indices of the tokens whose final hidden state is read, or None if at least
            half of them are.
        groups: How attention splits the row, on the `GROUPING_DEVICES`.
    """

    slots: Tensor
    real: Tensor
    shares: bool
    bounds: Tensor
    wanted: Tensor | None
    groups: Groups | None

    def to(self, device: torch.device, non_blocking: bool = False) -> "Packing":
        """Move the tensors. Accelerate calls this for each block of a model on several GPUs."""
        tensors: dict[str, Any] = {k: v for k, v in vars(self).items() if isinstance(v, Tensor)}
        moved = {k: v.to(device, non_blocking=non_blocking) for k, v in tensors.items()}
        return replace(self, **moved)


class VarlenLayout(NamedTuple):
    """The layout of a packed row, in the form that variable-length attention takes."""

    bounds: Tensor  # (rows + 1,): each sequence's offset, then n
    width: int  # at least the length of the longest sequence


def pack(
    sequences: Sequence[list[int]],
    last: Sequence[int],
    device: torch.device,
    share: bool,
    padding: tuple[int, int] | None = None,
) -> tuple[dict[str, Any], Tensor]:
    """Pack a batch into one row, for a network that `enable_packing` has prepared.

    Args:
        sequences: Unpadded token ids.
        last: For each sequence, the number of trailing tokens whose hidden states will be read.
        device: Where to put the tensors.
        share: Whether to compute only once a prefix that sequences share, such as a system prompt.
            With dropout they must not share, because each needs its own.
        padding: A token and a width, to end each shorter sequence as padding it on the right
            would. Nothing attends to padding, so its last token stands for all of it. This needs
            one of the `GROUPING_DEVICES`.
    Returns:
        The network's keyword arguments, and the packed indices (sum(last),) of the tokens to read.
    """
    is_grouped, real_lengths = device.type in GROUPING_DEVICES, np.array([*map(len, sequences)])
    order, prefixes = _prefixes(sequences, is_grouped) if share else ([], [])
    if not any(prefixes):
        order, prefixes = list(range(len(sequences))), [0] * len(sequences)
    pad_token, width = padding or (0, 0)
    sequences = [tokens + [pad_token] * (len(tokens) < width) for tokens in sequences]
    lengths = np.array([*map(len, sequences)])

    slots = np.zeros((len(sequences), lengths.max()), dtype=np.int64)
    tokens, real = list[int](), list[int]()
    for previous, row, shared in zip([0, *order], order, prefixes, strict=False):
        slots[row, :shared] = slots[previous, :shared]
        slots[row, shared : lengths[row]] = len(tokens) + np.arange(lengths[row] - shared)
        tokens += sequences[row][shared:]
        real += range(row * slots.shape[1] + shared, row * slots.shape[1] + lengths[row])
    rows, positions = np.divmod(real, slots.shape[1])
    is_padding = positions >= real_lengths[rows]
    positions[is_padding] = width - 1
    own = [slots[row, :length] for row, length in enumerate(lengths)]
    wanted = np.concatenate([each[len(each) - n :] for each, n in zip(own, last, strict=True)])
    unique_wanted = np.unique(wanted)

    is_cuda = device.type == "cuda"  # on Apple's GPUs, a non-blocking copy may read freed memory

    def tensor(values: Any) -> Tensor:
        return torch.as_tensor(values, dtype=torch.long).to(device, non_blocking=is_cuda)

    packing = Packing(
        slots=tensor(slots),
        real=tensor(real),
        shares=any(prefixes),
        bounds=tensor([0, *np.cumsum(lengths)]).int(),
        wanted=tensor(unique_wanted) if 2 * len(unique_wanted) < len(tokens) else None,
        groups=Groups([own[row] for row in order], positions, is_padding) if is_grouped else None,
    )
    arguments = packed_arguments(tensor(tokens), tensor(positions))
    return arguments | {"packing": packing}, tensor(wanted)


def packed_arguments(tokens: Tensor, positions: Tensor) -> dict[str, Any]:
    """Return the network's arguments for one packed row, from two tensors of shape (n,)."""
    # Transformers passes a 4D mask through as it is, so this dummy avoids an (n, n) mask.
    mask = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=tokens.device)
    return {"input_ids": tokens[None], "position_ids": positions[None], "attention_mask": mask}


def _prefixes(sequences: Sequence[list[int]], is_grouped: bool) -> tuple[list[int], list[int]]:
    """Order the sequences, and count how many tokens each is to share with the one before."""
    order = sorted(range(len(sequences)), key=lambda row: sequences[row] if is_grouped else row)
    counts = [0, *(common_prefix_length(sequences[a], sequences[b]) for a, b in pairwise(order))]
    saves_little = is_grouped and sum(counts) < _LEAST_SHARED * sum(map(len, sequences))
    return ([], []) if saves_little else (order, counts)
