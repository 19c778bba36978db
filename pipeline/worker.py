"""One worker's place in a job: its group, device, memory, cache and share of the graph."""

import os
import socket
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from partitioning.graph import Graph
from pipeline.device import choose_device
from pipeline.group import Group
from pipeline.settings import WorkerSettings
from pipeline.stores.cache import Cache, as_tensor
from pipeline.stores.owners import Owners

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def machine_memory() -> int:
    """Bytes of memory in this machine, or in this container if that is less."""
    limits = [Path(path).read_text().strip() for path in _CONTAINER_LIMITS if os.path.exists(path)]
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *(int(limit) for limit in limits if limit.isdigit())])


@dataclass(frozen=True)
class Worker:
    graph: Graph
    settings: WorkerSettings
    group: Group
    device: torch.device
    cache: Cache
    owners: Owners
    shards: range  # its own, which are none if there are more workers than shards
    memory: int  # this worker's share of its machine's, in bytes
    held: range  # the shards that it can read without asking another worker

    @classmethod
    def join(cls, graph: Graph, settings: WorkerSettings) -> "Worker":
        """A collective."""
        group, host = Group(), socket.gethostname()
        memory = machine_memory() if settings.memory_gb is None else int(settings.memory_gb * 1e9)
        hosts = group.objects(host)
        runs = [range(*(len(graph.shards) * at // group.size for at in (r, r + 1))) for r in range(group.size)]
        owners, device = Owners([graph.span(shards) for shards in runs], group), choose_device(settings.device)
        share = memory // hosts.count(host)
        return cls(graph, settings, group, device, Cache(settings), owners, runs[group.rank], share, graph.shards)

    def everywhere(self, column: str) -> torch.Tensor:
        """A collective: a numeric column of the nodes' shards, for all nodes."""
        values = self.graph.read_column(self.shards, column).to_numpy()
        return self.group.concat(as_tensor(values.view(np.int64) if values.dtype == np.uint64 else values))
