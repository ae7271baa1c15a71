"""The device's memory: blocks from the operating system, and tensors over parts of them."""

import contextlib
import ctypes
import mmap
import threading
import time
from collections.abc import Sequence

import torch

from ipu_dynamo.device.limits import out_of_memory, require_memory
from ipu_dynamo.device.plain import span

_HUGE_PAGE = 2 * 1024 * 1024
WORTH_HUGE_PAGES = 2 * _HUGE_PAGE
_WORTH_OWN_PAGES = 64 * 1024
_LARGEST_MARGIN = 64 * 1024 * 1024
_LARGE_ARENA = 16 * 1024 * 1024
_IDLE_SECONDS = 1.0  # mapping a large arena again costs milliseconds, which a caller this rare will not notice


class Pages:
    """Zeroed, page-aligned memory. Large blocks sit on huge pages, which spares the TLB in every matmul."""

    def __init__(self, size: int) -> None:
        require_memory(size)
        slack = _HUGE_PAGE if size >= _HUGE_PAGE else 0
        self.size = size
        try:
            self._map = mmap.mmap(-1, max(size, 1) + slack, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except (OSError, OverflowError) as error:
            raise out_of_memory(size, f"the system refused it ({error})") from None
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._map))
        self._skipped = -start % slack if slack else 0
        self.address = start + self._skipped
        if slack:
            with contextlib.suppress(OSError, AttributeError):
                self._map.madvise(mmap.MADV_HUGEPAGE, self._skipped, size // _HUGE_PAGE * _HUGE_PAGE)

    def tensor(self, offset: int, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
        return _strided(self._map, self._skipped + offset, dtype, shape, strides)


def empty_on_own_pages(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A contiguous tensor whose memory goes back to the system when it is freed, as the heap's may never do."""
    with torch.inference_mode(False):
        like = torch.empty(shape, dtype=dtype, device="meta")
        if like.nbytes < _WORTH_OWN_PAGES:
            return torch.empty(shape, dtype=dtype, device="cpu")
        return Pages(like.nbytes).tensor(0, dtype, shape, like.stride())


def prefer_huge_pages(address: int, size: int) -> None:
    """For a large result that is yet to be written: faulting it in page by page can take as long as computing it."""
    skipped = -address % _HUGE_PAGE
    # New pages hold zeros. Memory that ends in anything else is being reused, and is not worth a system call.
    if hasattr(mmap, "MADV_HUGEPAGE") and not ctypes.c_int64.from_address(address + size - 8).value:
        _madvise(address + skipped, (size - skipped) // _HUGE_PAGE * _HUGE_PAGE, mmap.MADV_HUGEPAGE)


_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def _strided(
    memory: object, offset: int, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]
) -> torch.Tensor:
    with torch.inference_mode(False):
        if 0 in shape:
            return torch.empty(tuple(shape), dtype=dtype, device="cpu")
        return torch.frombuffer(memory, dtype=dtype, count=span(shape, strides), offset=offset).as_strided(
            shape, strides
        )


def tensor_at(address: int, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
    """A tensor over memory that something else keeps alive."""
    window = _Window.from_address(address)
    return _strided(window, 0, dtype, shape, strides)


def bytes_at(address: int, size: int) -> memoryview:
    return memoryview(_Window.from_address(address)).cast("B")[:size]


# ctypes keeps every array type that it makes, so one that is large enough for any tensor serves them all.
_Window = ctypes.c_char * (1 << 46)


class ArenaPool:
    """Arenas that no call is using. Programs share them, so memory follows the largest program, not their number."""

    def __init__(self) -> None:
        self._idle: list[Pages] = []
        self._last_use = 0.0  # of a large arena
        self._watcher: threading.Thread | None = None

    def take(self, size: int) -> Pages:
        try:
            arena = self._idle.pop()
        except IndexError:
            return Pages(size)
        if arena.size >= size:
            return arena
        # Growing by a margin keeps a slowly lengthening sequence from mapping new memory on every call.
        margin = min(arena.size // 4, _LARGEST_MARGIN)
        del arena
        return Pages(size + margin)

    def give_back(self, arena: Pages) -> None:
        self._idle.append(arena)
        if arena.size >= _LARGE_ARENA:
            self._last_use = time.monotonic()
            if self._watcher is None or not self._watcher.is_alive():
                self._watcher = threading.Thread(target=self._clear_when_idle, name="ipu_dynamo-arenas", daemon=True)
                with contextlib.suppress(RuntimeError):  # no thread is to be had, as at exit
                    self._watcher.start()

    def _clear_when_idle(self) -> None:
        while (wait := self._last_use + _IDLE_SECONDS - time.monotonic()) > 0:
            time.sleep(wait)
        self._watcher = None
        self.clear()

    def clear(self) -> None:
        self._idle.clear()


ARENAS = ArenaPool()
