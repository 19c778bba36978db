"""Which sampler runs, and why."""

import functools
from typing import NamedTuple

import torch

from partitioning.errors import InputError
from pipeline.sampling.dgl_import import import_dgl
from pipeline.sampling.dgl_sampler import MAX_EDGES


class Choice(NamedTuple):
    name: str
    reason: str


@functools.cache
def dgl_obstacle(device: torch.device) -> str | None:
    """Why DGL cannot sample on `device`, found by trying."""
    try:
        dgl = import_dgl()
    except (ImportError, OSError, RuntimeError) as error:
        return f"DGL cannot be imported ({str(error).splitlines()[0]})"
    try:
        graph = dgl.graph(([0], [1])).to(device)
        dgl.sampling.sample_neighbors(graph, torch.tensor([1], device=device), 1)
    except dgl.DGLError:
        return f"this build of DGL {dgl.__version__} cannot sample on {device.type}"
    return None


def choose_sampler(wanted: str, device: torch.device, edges: int = 0, partitioned: bool = False) -> Choice:
    if wanted == "keyed":
        return Choice("keyed", "--sampler asks for it")
    if partitioned:
        obstacle: str | None = "the store is partitioned"
    elif edges > MAX_EDGES:
        obstacle = f"the graph has more than {MAX_EDGES:,} edges"
    else:
        obstacle = dgl_obstacle(device if wanted == "auto" else torch.device("cpu"))
    if obstacle is None:
        return Choice("dgl", "--sampler asks for it" if wanted == "dgl" else f"DGL can sample on {device.type}")
    if wanted == "dgl":
        raise InputError(f"--sampler dgl cannot run: {obstacle}. Use --sampler keyed, or see `sagepipe doctor`.")
    return Choice("keyed", obstacle)
