"""From Dynamo's graphs to ATen ops: the short way, and the graphs that cannot be compiled whole."""
