"""Settings of the whole process. The command line owns its process; the Python API does not."""

import atexit
import ctypes
import gc
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h


def tune_process() -> None:
    import huggingface_hub.utils.logging

    from winnow.trainer.runtime.gpus import usable_gpus

    huggingface_hub.utils.logging.set_verbosity_error()
    if not usable_gpus():
        keep_freed_memory()
        atexit.register(gc.freeze)  # a last collection of torch's objects would take a second


def keep_freed_memory() -> None:
    """glibc hands each large tensor back to the kernel, and a CPU step then waits on page faults."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
