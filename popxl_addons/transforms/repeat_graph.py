"""Turn a finished graph into a loop."""

from popxl import Graph

__all__ = ["repeat_graph"]


def repeat_graph(graph: Graph, repeat_count: int) -> Graph:
    """Make `graph` run all its present operations `repeat_count` times, and return it."""
    graph._loop_from(0, repeat_count)
    return graph
