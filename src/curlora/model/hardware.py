"""Choose the device and the precision, and set the process up for work on a CPU."""

import ctypes
import os
import platform
from importlib.metadata import version

import joblib
import torch

from curlora.config.schema import MIXED
from curlora.errors import InputError
from curlora.runtime import runtime

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # `mallopt` parameters, from glibc's malloc.h


def choose_device(name: str) -> torch.device:
    """Return the torch device that `--device` names, or raise `InputError` if it does not work.

    `auto` means CUDA if available, and otherwise the CPU. Under torchrun, `auto` assigns a
    machine's GPUs to its processes in turn.
    """
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
        if name == "cpu" or runtime().world_size == 1:
            return torch.device(name)
        torch.cuda.set_device(runtime().local_rank % torch.cuda.device_count())
    try:
        return torch.ones(1, device=name).add(1).to("cpu").to(name).device
    except Exception as error:  # each backend has its own way to say that it is absent
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise InputError(f"--device {name}: cannot be used ({reason}). Try `auto`.") from None


def choose_dtype(name: str, device: torch.device) -> str:
    """Return the dtype `name`, with `auto` resolved to bfloat16 on a capable GPU, else float32.

    The checkpoint's own dtype is not used: bfloat16 can be a hundred times slower on a CPU.
    """
    if name != "auto":
        return name
    is_native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return "bfloat16" if is_native else "float32"


def has_fast_bfloat16() -> bool:
    """Return whether this CPU has bfloat16 matrix instructions: AVX512-BF16 or AMX."""
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))


def refuse_slow_dtype(dtype: str, device: torch.device) -> None:
    """Raise `InputError` if `dtype` is `bfloat16-mixed` and `device` would gain nothing from it.

    Mixed precision helps only on a CPU with bfloat16 instructions.
    """
    if dtype != MIXED:
        return
    if device.type != "cpu":
        raise InputError(f"`model.dtype: {MIXED}` is for CPUs. On a GPU, use `auto`.")
    if not has_fast_bfloat16():
        raise InputError(
            f"`model.dtype: {MIXED}` would be many times slower than float32 on this CPU, which "
            "has neither AVX512-BF16 nor AMX. Use `float32`, or a machine that has one of them."
        )


def fit_threads_to_quota() -> None:
    """Limit torch's threads to the container's CPU quota, unless the user set a thread count."""
    if not os.environ.keys() & {"OMP_NUM_THREADS", "MKL_NUM_THREADS"}:
        torch.set_num_threads(min(torch.get_num_threads(), joblib.cpu_count()))


def keep_freed_memory() -> None:
    """Make glibc keep up to 1 GB of freed memory for reuse. This affects the whole process."""
    # By default it returns large blocks to the kernel, which zeroes them again page by page.
    # That costs about a tenth of a training step on a CPU.
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    # Older versions of glibc refuse a threshold above 32 MB.
    for megabytes in (128, 32):
        if libc.mallopt(_M_MMAP_THRESHOLD, megabytes << 20):
            libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
            return


def return_freed_memory() -> None:
    """Make glibc give freed memory back to the system, until `keep_freed_memory` is called."""
    # Loading mixes large temporary tensors with weights that stay. In one heap, the gaps that this
    # leaves come to several times the size of a quantised model.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 1 << 20)
        libc.malloc_trim(0)


def environment(device: torch.device) -> dict[str, str]:
    """Return library versions, the platform, the device and the thread count, for a manifest."""
    packages = ("curlora-continual-eval", "torch", "transformers", "peft", "tokenizers")
    return {
        **{package: version(package) for package in packages},
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "threads": str(torch.get_num_threads()),
    }
