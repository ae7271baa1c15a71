"""Trees of replica groupings."""

from __future__ import annotations

from collections.abc import Iterable

from popxl import ReplicaGrouping
from popxl_addons.dot_tree import DotTree

__all__ = ["NamedReplicaGrouping"]


class NamedReplicaGrouping(DotTree[ReplicaGrouping]):
    @classmethod
    def build_groups(cls, names: Iterable[str], value: ReplicaGrouping) -> NamedReplicaGrouping:
        return cls.from_dict(dict.fromkeys(names, value))
