"""PyTorch's own OpenMP pool. A second pool would fight it for the cores."""

import ctypes
import functools
import os
import warnings
from typing import NamedTuple

import torch

_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True


os.register_at_fork(after_in_child=_note_fork)


class Pool(NamedTuple):
    """Addresses of the pool's C functions."""

    parallel: int = 0
    thread_number: int = 0
    team_size: int = 0


def c_function(name: str, library: str | None = None) -> int:
    return ctypes.cast(getattr(ctypes.CDLL(library), name), ctypes.c_void_p).value or 0


@functools.cache
def pool() -> Pool:
    # Looking a symbol up in torch's library searches the libraries that it loaded too.
    folder = os.path.join(os.path.dirname(torch.__file__), "lib")
    for library in ("libtorch_cpu.so", "libtorch_cpu.dylib"):
        try:
            names = "GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads"
            return Pool(*(c_function(name, os.path.join(folder, library)) for name in names))
        except (OSError, AttributeError):
            continue
    warnings.warn("PyTorch's OpenMP pool was not found, so ipu_dynamo runs on one thread.", stacklevel=2)
    return Pool()


def team_size() -> int:
    """A forked child inherits the pool's bookkeeping but not its threads, and would wait for them for ever."""
    return 1 if _forked or not pool().parallel else torch.get_num_threads()
