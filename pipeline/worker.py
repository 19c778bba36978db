"""One worker's place in a job: its group, device, memory, cache and share of the graph."""

import os
import socket
from dataclasses import dataclass
from pathlib import Path

import torch

from partitioning.errors import InputError
from partitioning.graph import Graph
from pipeline.group import Group
from pipeline.settings import WorkerSettings
from pipeline.stores.cache import Cache
from pipeline.stores.owners import Owners

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def machine_memory() -> int:
    """Bytes of memory in this machine, or in this container if that is less."""
    limits = [Path(path).read_text().strip() for path in _CONTAINER_LIMITS if os.path.exists(path)]
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *(int(limit) for limit in limits if limit.isdigit())])


def choose_device(wanted: str) -> torch.device:
    if wanted != "cpu" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if wanted == "cuda":
        raise InputError(
            f"--device cuda: torch {torch.__version__} finds no GPU on {socket.gethostname()}. "
            "Run `sagepipe doctor` for the fix, or use --device cpu."
        )
    return torch.device("cpu")


@dataclass(frozen=True)
class Worker:
    graph: Graph
    group: Group
    device: torch.device
    cache: Cache
    owners: Owners
    memory: int  # this worker's share of its machine's, in bytes
    held: range  # the shards that it can read without asking another worker

    @classmethod
    def join(cls, graph: Graph, settings: WorkerSettings) -> "Worker":
        """A collective."""
        group, host = Group(), socket.gethostname()
        memory = machine_memory() if settings.memory_gb is None else int(settings.memory_gb * 1e9)
        hosts = group.objects(host)
        cache = Cache(settings)
        owners = Owners(graph, group)
        return cls(
            graph, group, choose_device(settings.device), cache, owners, memory // hosts.count(host), graph.shards
        )
