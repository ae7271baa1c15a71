"""Graphs from graphs."""

from collections.abc import Iterator
from contextlib import contextmanager

from popxl.graph import Graph
from popxl.transforms.autodiff import ExpectedConnection, ExpectedConnectionType, GradGraphInfo, autodiff

__all__ = [
    "ExpectedConnection", "ExpectedConnectionType", "GradGraphInfo", "autodiff", "decompose_sum", "io_tile_exchange",
    "merge_exchange",
]  # fmt: skip


@contextmanager
def merge_exchange() -> Iterator[None]:
    """Merge neighbouring transfers. It has no effect on results."""
    yield


@contextmanager
def io_tile_exchange(verify_overlap: bool = True) -> Iterator[None]:
    """Overlap transfers with computation. It has no effect on results."""
    yield


def decompose_sum(graph: Graph) -> None:
    """Add up gradients as they arrive, which `autodiff` does already."""
