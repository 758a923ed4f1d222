"""Have the C library keep freed memory, so that each step reuses the last one's."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, which then zeroes them again page by page.

    That costs a CPU about a tenth of a training step. The setting holds for the whole process.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    # Older versions refuse more than 32 MB.
    if any(libc.mallopt(_MMAP_THRESHOLD, megabytes << 20) for megabytes in (128, 32)):
        libc.mallopt(_TRIM_THRESHOLD, 1 << 30)
