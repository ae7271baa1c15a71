"""PopDist's API on `torch.distributed`: one training run over several processes, started by `torchrun`.

A process is an instance. POPDIST_NUM_TOTAL_REPLICAS gives the replicas of all instances together, by default one each.
"""

import os
from collections.abc import Callable, Collection
from datetime import timedelta
from typing import Any

from torch import distributed

__all__ = [
    "checkNumIpusPerReplica",
    "execute_on_instances",
    "getInstanceIndex",
    "getLocalInstanceIndex",
    "getNumInstances",
    "getNumIpusPerReplica",
    "getNumLocalReplicas",
    "getNumTotalReplicas",
    "getReplicaIndexOffset",
    "init",
    "isBackendInitialized",
    "isPopdistEnvSet",
    "isUniformReplicasPerInstance",
    "synchronize",
]

# Long enough for one process to compile, validate or save while the others wait.
_DEFAULT_TIMEOUT_SECONDS = 1800


def isPopdistEnvSet() -> bool:
    """Whether a launcher started this process as one of a group."""
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def init() -> None:
    """Connect to the other instances, if there are any. Calling it again does nothing."""
    if isPopdistEnvSet() and not isBackendInitialized():
        seconds = _number("POPDIST_TIMEOUT_SECONDS", _DEFAULT_TIMEOUT_SECONDS)
        distributed.init_process_group("gloo", timeout=timedelta(seconds=seconds))


def isBackendInitialized() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def synchronize() -> None:
    """Wait until every instance has got here."""
    init()
    if isBackendInitialized():
        distributed.barrier()


def execute_on_instances(instances: Collection[int], function: Callable, *args: Any, **kwargs: Any) -> Any:
    """Call `function` on some instances while the others wait. Those get None."""
    result = function(*args, **kwargs) if getInstanceIndex() in instances else None
    synchronize()
    return result


def getNumInstances() -> int:
    return _number("WORLD_SIZE", 1)


def getInstanceIndex() -> int:
    return _number("RANK", 0)


def getLocalInstanceIndex() -> int:
    """This instance's number among those on the same machine."""
    return _number("LOCAL_RANK", 0)


def getNumTotalReplicas() -> int:
    total, instances = _number("POPDIST_NUM_TOTAL_REPLICAS", getNumInstances()), getNumInstances()
    if total < 1 or total % instances:
        raise ValueError(f"POPDIST_NUM_TOTAL_REPLICAS is {total}, which does not divide among {instances} instances.")
    return total


def getNumLocalReplicas() -> int:
    return getNumTotalReplicas() // getNumInstances()


def getReplicaIndexOffset() -> int:
    """The number of this instance's first replica, among all replicas."""
    return getInstanceIndex() * getNumLocalReplicas()


def isUniformReplicasPerInstance() -> bool:
    return True


def getNumIpusPerReplica() -> int:
    return _number("POPDIST_NUM_IPUS_PER_REPLICA", 1)


def checkNumIpusPerReplica(expected: int) -> bool:
    """Whether `expected` agrees with POPDIST_NUM_IPUS_PER_REPLICA. Any number does if that is not set."""
    return _number("POPDIST_NUM_IPUS_PER_REPLICA", expected) == expected


def _number(variable: str, default: int) -> int:
    text = os.environ.get(variable, str(default))
    if not text.strip().isdecimal():
        raise ValueError(f"{variable} must be a whole number, not {text!r}.")
    return int(text)
