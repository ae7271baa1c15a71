"""PopTorch options that follow the launcher's settings."""

import popdist
import poptorch

__all__ = ["Options"]


class Options(poptorch.Options):
    """`poptorch.Options`, with this instance's replicas and its place among the processes filled in."""

    def __init__(self, ipus_per_replica: int | None = None) -> None:
        super().__init__()
        if ipus_per_replica is not None and not popdist.checkNumIpusPerReplica(ipus_per_replica):
            raise ValueError(
                f"The model uses {ipus_per_replica} IPUs for each replica, "
                f"but POPDIST_NUM_IPUS_PER_REPLICA is {popdist.getNumIpusPerReplica()}."
            )
        self.replicationFactor(popdist.getNumLocalReplicas())
        self.Distributed.configureProcessId(popdist.getInstanceIndex(), popdist.getNumInstances())
