"""What link prediction has in common with and without times."""

import torch
from torch import nn

from partitioning.formats.graph import EdgeSet, Graph
from partitioning.io import InputError
from pipeline.config.settings import TrainSettings
from pipeline.heads.similarity import SimilarityHead
from pipeline.nn.mean import MeanLayer
from pipeline.nn.model import Model
from pipeline.runtime.process_group import ProcessGroup
from pipeline.sampling.query import ColdStart
from pipeline.stores import View, Worker
from pipeline.tasks.objective import Objective, SeedsType

_HELD_OUT_FRACTION = 0.1
_COLD_SHARE = 1 / 3  # of the destinations that lose their id vector
_FEATURE_SCALE = 0.03  # of the features' random weights, which would otherwise drown the small id vectors


class EdgeObjective(Objective[SimilarityHead, SeedsType]):
    """An objective whose examples are the edges of one relation. The score of a pair is their cosine."""

    min_spread = 0.02

    def __init__(self, edge_set: EdgeSet, group: ProcessGroup, cold_start: ColdStart | None = None) -> None:
        self.edge_set = edge_set
        self.one_type = edge_set.src is edge_set.dst
        self.group = group
        self.cold_start = cold_start

    @torch.no_grad()
    def init_layers(self, model: Model) -> None:
        """Starts the maps of id vectors as the identity, so that a node begins as its own plus its neighbours' mean.

        A user's neighbours are then in the items' space from the first step on, as in LightGCN.
        """
        id_dims = {node_type: encoder.encoding.id_dim for node_type, encoder in model.encoders.items()}
        if not id_dims[self.edge_set.dst.type]:  # its features then have all the work, for new nodes and old
            self.cold_start = None
        if not any(id_dims.values()):
            return
        first_own_weight = own_weight(self.edge_set)
        for depth, layers in enumerate(model.layers.stack):
            widths = dict.fromkeys(id_dims, model.layers.dim) if depth else id_dims
            for edge_type, layer in layers.items():
                if not isinstance(layer, MeanLayer):
                    return
                src, _, dst = edge_type
                layer.fc_self.bias.zero_()
                if model.edges and edge_type in model.edges.stack[depth]:
                    model.edges.stack[depth][edge_type].fc_edges.weight.mul_(_FEATURE_SCALE)
                num_self_terms = sum(other[2] == dst for other in layers)  # each edge type adds the node's own row
                _pass_through(layer.fc_neigh, widths[src], 1.0)
                _pass_through(layer.fc_self, widths[dst], (1.0 if depth else first_own_weight) / num_self_terms)


def _pass_through(linear: nn.Linear, width: int, scale: float) -> None:
    """Makes a map hand on its last `width` inputs times `scale`, and shrinks the weights of the others."""
    linear.weight.mul_(_FEATURE_SCALE)
    linear.weight[:, linear.in_features - width :] = scale * torch.eye(linear.out_features, width)


def own_weight(edge_set: EdgeSet) -> float:
    """Returns how much a node's own id vector counts at the start, beside the mean of its neighbours'.

    With times that mean is of the latest few, and would move an embedding too much from one night to the next.
    """
    return 1.0 if edge_set.timed or edge_set.src is edge_set.dst else 0.2


def cold_start(graph: Graph, edge_set: EdgeSet, settings: TrainSettings) -> ColdStart | None:
    """Returns how training poses some destinations as new ones, if anything but the relation could place those."""
    if edge_set.src is edge_set.dst or not graph.describes_without(edge_set):
        return None
    return ColdStart(edge_set.type, _COLD_SHARE * settings.id_dropout)


def link_view(edge_set: EdgeSet, settings: TrainSettings) -> View:
    """Returns the graph without the relation's held-out edges."""
    return View(edge_set.src.type if settings.inductive else None, edge_set.relation, _HELD_OUT_FRACTION)


def refuse_no_edges(worker: Worker, edge_set: EdgeSet, num_own_edges: int) -> None:
    """Refuses a relation of which no worker has a training edge. A collective."""
    if not worker.group.total(num_own_edges):
        raise InputError(
            f"Training sees no edges of {edge_set.relation} in {worker.graph.folder}. Check its table, "
            "its split and --inductive."
        )
