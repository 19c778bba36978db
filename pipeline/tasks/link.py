"""Link prediction, as for recommendations: an edge's source must pick its destination from those of the whole batch."""

from dataclasses import replace
from typing import Self

import torch
from torch import Tensor, nn

from partitioning.formats.graph import EdgeSet
from partitioning.io import InputError, log
from pipeline.config.settings import TrainSettings
from pipeline.nn.mean import MeanLayer
from pipeline.nn.model import Model
from pipeline.sampling.loader import RandomKeys
from pipeline.sampling.query import Query
from pipeline.stores import Seeds, Store
from pipeline.stores.view import View
from pipeline.stores.worker import Worker
from pipeline.tasks.contrastive import in_batch_bytes, in_batch_mask, in_batch_softmax
from pipeline.tasks.ranking import RankingEvaluator, ranking_evaluators
from pipeline.tasks.task import NO_EARLY_STOPPING, Task, choose_metric, refuse_class_weight

HELD_OUT_FRACTION = 0.1
_OF_FEATURES = 0.03  # scales their random weights, which would otherwise drown the small id vectors
MAX_VALIDATION_SOURCES = 16_384  # after each epoch


class LinkPrediction(Task):
    """Each training edge of one relation is an example, whose seed is its source. The score of a pair is their cosine.

    The loss is the in-batch softmax, corrected for popularity. A source's other destinations are no negatives, and the
    edge itself is hidden from both its ends. Within one type, the batch's sources are candidates too: a node that no
    edge leads to would otherwise never be a negative, and could rank first.
    """

    learning_rate = 0.001
    min_spread = 0.02
    rankings: dict[str, RankingEvaluator]

    def __init__(self, worker: Worker, edge_set: EdgeSet, view: View, temperature: float) -> None:
        """A collective."""
        self.edge_set, self.relation, self.training_view, self.evaluation_view = edge_set, edge_set.relation, view, view
        self._temperature, self._group = temperature, worker.group
        self.out_edges = worker.edges.out_edges(edge_set, view)
        self.capturable = edge_set.reverse is not None  # or else the store has no out-edges to keep on a GPU
        own = self.out_edges.slice(worker.books[edge_set.src.type].own_span)
        if not worker.group.total(len(own.indices)):
            raise InputError(
                f"Training sees no edges of {edge_set.relation} in {worker.graph.folder}. Check its table, "
                "its split and --inductive."
            )
        book, counts = worker.books[edge_set.dst.type], worker.edges.own(edge_set, view).degrees()
        self._one_type, sources = edge_set.src is edge_set.dst, torch.repeat_interleave(own.degrees())
        log_counts = (counts + own.degrees() if self._one_type else counts).float().log()  # as a batch's candidate
        of_dst = [
            book.fetch(log_counts, dst) for dst in book.group.pad_to_longest(own.source_chunks(), own.indices[:0])
        ]
        log_q = torch.stack([torch.cat(of_dst), *([log_counts[sources]] if self._one_type else [])], 1)
        self.seeds = Seeds(edge_set.src.type, sources + own.first, {"dst": own.indices, "log q": log_q})

    @classmethod
    def from_graph(cls, worker: Worker, settings: TrainSettings) -> Self:
        metric = choose_metric(settings, ["recall_at_20", "ndcg_at_20", "mrr"], "--objective link")
        refuse_class_weight(settings, "link")
        edge_set = worker.graph.predicted(settings.relation)
        view = View(edge_set.src.type if settings.inductive else None, edge_set.relation, HELD_OUT_FRACTION)
        task = cls(worker, edge_set, view, settings.temperature)
        task.metric, task.rankings = metric, ranking_evaluators(worker, edge_set, view)
        # Every destination is ranked, and inference embeds them all sooner than sampling would.
        task.evaluators, task.validates_exactly = dict(task.rankings), view
        if "val" in task.evaluators:
            task.epoch_evaluator = task.rankings["val"].of_at_most(MAX_VALIDATION_SOURCES)
        else:
            log.warning("There are too few edges to hold any out, so %s", NO_EARLY_STOPPING)
        return task

    @torch.no_grad()
    def init_layers(self, model: Model) -> None:
        """Starts the maps of id vectors as the identity, so that a node begins as its own plus its neighbours' mean.

        A user's neighbours are then in the items' space from the first step on, as in LightGCN.
        """
        layers, encoders = model.layers, model.encoders
        for depth, of_depth in enumerate(layers.stack):
            for (src, relation, dst), layer in of_depth.items():
                if not isinstance(layer, MeanLayer) or not any(each.encoding.id_dim for each in encoders.values()):
                    return
                layer.fc_self.bias.zero_()
                if model.edges and (of_edges := model.edges.stack[depth].get((src, relation, dst))):
                    of_edges.fc_edges.weight.mul_(_OF_FEATURES)
                terms = sum(edge_type[2] == dst for edge_type in of_depth)  # each of which has the node's own row
                for linear, node_type, scale in ((layer.fc_neigh, src, 1.0), (layer.fc_self, dst, 1 / terms)):
                    width = layers.dim if depth else encoders[node_type].encoding.id_dim
                    linear.weight.mul_(_OF_FEATURES)[:, linear.in_features - width :] = scale * torch.eye(
                        layers.dim, width
                    )

    def nodes_to_embed(self, store: Store, seeds: Seeds, keys: RandomKeys) -> Query:
        """Returns the sources, and then the destinations."""
        (src_type, _, dst_type), src, dst = self.edge_set.type, seeds.nodes, seeds.data["dst"].long()
        out_edges = store.samplers[self.edge_set.reverse].adjacency if self.edge_set.reverse else self.out_edges
        candidates = torch.cat([dst, src]) if self._one_type else dst
        mask = in_batch_mask(out_edges, src, candidates, self._one_type, store.books[src_type].group)
        edges = torch.stack([src, dst], 1)
        ends = Seeds(src_type, src, excluded_edges=edges), Seeds(dst_type, dst, excluded_edges=edges)
        return Query(
            ends, exclude=self.edge_set.both_directions, seeds=replace(seeds, data=seeds.data | {"no negatives": mask})
        )

    def loss_bytes(self, num_seeds: int, batch_size: int, dim: int) -> int:
        return in_batch_bytes(num_seeds, 2 * batch_size if self._one_type else batch_size)

    def loss(self, head: nn.Module | None, z: Tensor, seeds: Seeds, loss_weights: Tensor) -> Tensor:
        mask, log_q = seeds.data["no negatives"], seeds.data["log q"].T.flatten()
        z = torch.cat([z, z[: len(seeds)]]) if self._one_type else z
        return in_batch_softmax(z, loss_weights, mask, log_q, self._temperature, self._group)
