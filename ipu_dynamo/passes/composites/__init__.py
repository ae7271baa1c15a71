"""Our own decompositions: ops that are best written as other ops. `NotImplemented` leaves a case as it is."""

from ipu_dynamo.passes.composites import algebra, embedding_bag, indexing, random, resampling, statistics  # noqa: F401
from ipu_dynamo.passes.composites.table import COMPOSITES

__all__ = ["COMPOSITES"]
