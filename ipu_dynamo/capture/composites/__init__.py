"""Our own decompositions: ops that are best written as other ops. `NotImplemented` leaves a case as it is."""

from ipu_dynamo.capture.composites import (  # noqa: F401
    algebra,
    creation,
    embedding_bag,
    grid_sampling,
    indexing,
    lists,
    margins,
    normalization,
    quantised,
    random,
    resampling,
    statistics,
    transformer,
)
from ipu_dynamo.capture.composites.table import COMPOSITES

__all__ = ["COMPOSITES"]
