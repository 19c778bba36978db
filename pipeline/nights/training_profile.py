"""What a model keeps of its training graph, so that a night with none before it has something to be compared with."""

import itertools
from dataclasses import dataclass
from typing import Self

import numpy as np
import safetensors.numpy

from partitioning.formats.graph import TEST, TIME, VAL, EdgeSet, Graph
from partitioning.formats.layout import WEIGHTS
from partitioning.formats.manifest import ModelManifest
from partitioning.formats.types import NodeType
from partitioning.io import Folder
from pipeline.nights.node_columns import NodeRows, NodeSample, has_columns, sampled_nodes

PROFILE_PREFIX = "profile."  # of the names of these tensors, among the model's. `load_saved_model` drops them.
_BATCHES = 2
_QUANTILES = 256


def training_profile(graph: Graph, hidden: NodeType | None) -> dict[str, np.ndarray]:
    """Returns the tensors to save. They tell nothing of the validation and test nodes of the type `hidden`."""
    tensors = {}
    for name, nodes in graph.node_sets.items():
        tensors[_name("nodes", name, "count")] = np.array([nodes.num_nodes])
        if has_columns(nodes):
            chosen = sampled_nodes(nodes)
            if name == hidden:
                chosen = chosen[~np.isin(nodes.take(chosen, "split").to_numpy(), [VAL, TEST])]
            tensors |= NodeSample.of(NodeRows.read(nodes, chosen)).tensors(_name("nodes", name, ""))
    for name in graph.manifest.relations:
        edge_set = graph.predicted(name)
        tensors[_name("edges", name, "count")] = np.array([edge_set.num_edges])
        if edge_set.timed and edge_set.num_edges:
            tensors[_name("edges", name, "times")] = _time_quantiles(edge_set)
    return tensors


def _name(table: str, subject: str, what: str) -> str:
    return f"{PROFILE_PREFIX}{table}.{subject}.{what}"


def _time_quantiles(edge_set: EdgeSet) -> np.ndarray:
    batches = (edges.edata[TIME] for shard in edge_set.shards for edges in edge_set.read(shard))
    times = np.sort(np.concatenate(list(itertools.islice(batches, _BATCHES))))
    return times[np.arange(1, _QUANTILES + 1) * len(times) // _QUANTILES - 1]


@dataclass(frozen=True)
class TrainingProfile:
    """Reads those tensors. An older model has none, and everything is then None."""

    tensors: dict[str, np.ndarray]

    @classmethod
    def read(cls, folder: Folder, model: ModelManifest) -> Self:
        tensors = safetensors.numpy.load(model.inventory(folder).read(WEIGHTS))
        return cls({name: tensor for name, tensor in tensors.items() if name.startswith(PROFILE_PREFIX)})

    def node_sample(self, node_type: NodeType) -> NodeSample | None:
        if _name("nodes", node_type, "codes") not in self.tensors:
            return None
        return NodeSample.from_tensors(self.tensors, _name("nodes", node_type, ""))

    def nodes(self, node_type: NodeType) -> int | None:
        count = self.tensors.get(_name("nodes", node_type, "count"))
        return None if count is None else int(count[0])

    def edges(self, relation: str, before: float | None) -> int | None:
        """Returns the number of a relation's edges. Where they have times, it is about that `before` one."""
        count = self.tensors.get(_name("edges", relation, "count"))
        if count is None:
            return None
        times = self.tensors.get(_name("edges", relation, "times"))
        share = 1.0 if times is None or before is None else np.mean(times < before)
        return int(count[0] * share)
