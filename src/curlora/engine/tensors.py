"""Named tensors, nested by slashes in their names so that one file can hold them all."""

from torch import Tensor

Tensors = dict[str, Tensor]


def under(prefix: str, tensors: Tensors) -> Tensors:
    return {f"{prefix}/{key}": value for key, value in tensors.items()}


def below(prefix: str, tensors: Tensors) -> Tensors:
    """The tensors whose names start with `prefix/`, without it."""
    start = f"{prefix}/"
    return {key[len(start) :]: value for key, value in tensors.items() if key.startswith(start)}


def copied(tensors: Tensors) -> Tensors:
    """Copies on the CPU, which further training leaves alone."""
    return {key: value.detach().to("cpu", copy=True).contiguous() for key, value in tensors.items()}
