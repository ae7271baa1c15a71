"""The device's memory: blocks from the operating system, and tensors over parts of them."""

import contextlib
import ctypes
import mmap
from collections.abc import Sequence
from pathlib import Path

import torch

from ipu_dynamo.errors import DeviceMemoryError

_HUGE_PAGE = 2 * 1024 * 1024
WORTH_HUGE_PAGES = 2 * _HUGE_PAGE
_CHECKED_FROM = 64 * 1024 * 1024  # reading the machine's limits is not worth it for less


class Block:
    """Zeroed, page-aligned memory. Large blocks sit on huge pages, which spares the TLB in every matmul."""

    def __init__(self, size: int) -> None:
        require_memory(size)
        slack = _HUGE_PAGE if size >= _HUGE_PAGE else 0
        self.size = size
        self._map = mmap.mmap(-1, max(size, 1) + slack, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._map))
        self._skipped = -start % slack if slack else 0
        self.address = start + self._skipped
        if slack:
            with contextlib.suppress(OSError, AttributeError):
                self._map.madvise(mmap.MADV_HUGEPAGE)

    def tensor(self, offset: int, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
        return _strided(self._map, self._skipped + offset, dtype, shape, strides)


def prefer_huge_pages(address: int, size: int) -> None:
    """For a large result that is yet to be written: faulting it in page by page can take as long as computing it."""
    skipped = -address % _HUGE_PAGE
    if hasattr(mmap, "MADV_HUGEPAGE"):
        _madvise(address + skipped, (size - skipped) // _HUGE_PAGE * _HUGE_PAGE, mmap.MADV_HUGEPAGE)


_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    return 0 if 0 in shape else 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides))


def _strided(
    memory: object, offset: int, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]
) -> torch.Tensor:
    with torch.inference_mode(False):
        if 0 in shape:
            return torch.empty(tuple(shape), dtype=dtype, device="cpu")
        return torch.frombuffer(memory, dtype=dtype, count=_span(shape, strides), offset=offset).as_strided(
            shape, strides
        )


def tensor_at(address: int, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
    """A tensor over memory that something else keeps alive."""
    window = _Window.from_address(address)
    return _strided(window, 0, dtype, shape, strides)


# ctypes keeps every array type that it makes, so one that is large enough for any tensor serves them all.
_Window = ctypes.c_char * (1 << 46)


def _available_bytes() -> int | None:
    limits = []
    with contextlib.suppress(OSError, ValueError, KeyError):
        figures = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
        limits.append((int(figures["MemAvailable:"]) + int(figures["SwapFree:"])) * 1024)
    with contextlib.suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits, default=None)


def require_memory(size: int) -> None:
    """Refuse at once what the kernel would grant now and kill the process for later."""
    available = _available_bytes() if size >= _CHECKED_FROM else None
    if available is not None and size > available:
        raise DeviceMemoryError(
            f"This program needs {size / 2**30:.2f} GiB, but the machine has {available / 2**30:.2f} GiB free. "
            "Use a smaller batch or model."
        )


class ArenaPool:
    """Arenas that no call is using. Programs share them, so memory follows the largest program, not their number."""

    def __init__(self) -> None:
        self._idle: list[Block] = []
        self.give_back = self._idle.append

    def take(self, size: int) -> Block:
        try:
            arena = self._idle.pop()
        except IndexError:
            return Block(size)
        if arena.size >= size:
            return arena
        # Growing by a margin keeps a slowly lengthening sequence from mapping new memory on every call.
        margin = min(arena.size // 4, _CHECKED_FROM)
        del arena
        return Block(size + margin)

    def clear(self) -> None:
        self._idle.clear()


ARENAS = ArenaPool()
