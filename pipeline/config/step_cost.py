"""Estimates what a training step costs, from counts alone. It reads no clock, so a race is repeatable."""

import collections
import math

from partitioning.formats.types import NodeType
from pipeline.config.plan import RunPlan
from pipeline.config.refusals import samples_in_time
from pipeline.config.settings import TrainSettings

# Nanoseconds on one CPU core, forward and backward. Only their ratios matter.
_PER_LAYER = 2e6
_PER_RESIDUAL_BLOCK = 1e6
_PER_EDGE = 60.0
_PER_GATHERED_VALUE = 0.3
_PER_SPARSE_MULTIPLY_ADD = 0.15
_PER_INPUT_MULTIPLY_ADD = 0.03  # the inputs need no gradient
_PER_HIDDEN_MULTIPLY_ADD = 0.06
_PER_DROPPED_INPUT = 3.0
_PER_DENSIFIED_INPUT = 4.0
_PER_HIDDEN_VALUE = 5.0  # for each of its activation, dropout and LayerNorm
_PER_WEIGHT = 15.0  # its update, and its share of the checkpoints


def step_cost(plan: RunPlan, in_feats: float, nonzeros: float | None) -> float:
    """Returns a number that grows as the time of a step does. It is for comparing plans on the same graph.

    Args:
        plan: The settings and the graph.
        in_feats: The width of the average node's input.
        nonzeros: How many of those values are stored, if the features are sparse.
    """
    settings = plan.settings
    dim = settings.dim
    is_residual = settings.architecture == "residual"
    cost = 0.0
    nodes = _seeds(plan)
    for depth in reversed(range(len(settings.fanouts))):
        computed = sum(nodes.values())
        edges, nodes = _sample_hop(plan, nodes, depth)
        cost += _PER_LAYER + edges * _PER_EDGE
        cost += computed * dim * (1 + is_residual + bool(settings.dropout)) * _PER_HIDDEN_VALUE
        if is_residual:
            cost += _PER_RESIDUAL_BLOCK + computed * dim * dim * _PER_HIDDEN_MULTIPLY_ADD
        if depth:
            cost += edges * dim * _PER_GATHERED_VALUE
            cost += computed * 2 * dim * dim * _PER_HIDDEN_MULTIPLY_ADD
        else:
            cost += _input_cost(settings, computed, edges, in_feats, nonzeros)
    return cost


def _input_cost(settings: TrainSettings, nodes: float, edges: float, in_feats: float, nonzeros: float | None) -> float:
    """Returns the cost of reading the features and multiplying them, for so many `nodes` and `edges` into them."""
    num_maps = 3 if settings.architecture == "residual" else 2  # for a node, its neighbours and any skip connection
    weights = num_maps * in_feats * settings.dim
    cost = weights * _PER_WEIGHT
    if nonzeros is not None and not settings.input_dropout:  # which makes the rows dense
        return cost + (nodes + edges) * nonzeros * settings.dim * _PER_SPARSE_MULTIPLY_ADD
    cost += edges * (nonzeros or in_feats) * _PER_GATHERED_VALUE
    cost += nodes * weights * _PER_INPUT_MULTIPLY_ADD
    if settings.input_dropout:
        cost += nodes * 2 * in_feats * _PER_DROPPED_INPUT
    if nonzeros is not None:
        cost += nodes * 2 * in_feats * _PER_DENSIFIED_INPUT
    return cost


def _seeds(plan: RunPlan) -> dict[NodeType, float]:
    """Returns the seeds of a worker's batch, by type. Without labels they count as spread over all types."""
    batch_size = plan.settings.batch_size_per_worker or plan.settings.batch_size
    if plan.targets:
        return {plan.targets.node_type: batch_size}
    labelled = plan.graph.labelled(plan.settings.target_type) if plan.predicts else None
    if labelled:
        return {labelled.type: min(batch_size, labelled.num_nodes)}
    return dict.fromkeys(plan.graph.node_sets, batch_size / len(plan.graph.node_sets))


def _sample_hop(plan: RunPlan, nodes: dict[NodeType, float], depth: int) -> tuple[float, dict[NodeType, float]]:
    """Returns the expected number of edges that are sampled into `nodes`, and the nodes that the layer below needs."""
    graph = plan.graph
    edges = 0.0
    sources: dict[NodeType, float] = collections.defaultdict(float, nodes)
    for node_type, count in nodes.items():
        for edge_set in graph.edges_into(node_type):
            mean_degree = edge_set.num_edges / max(edge_set.dst.num_nodes, 1)
            fanout = plan.settings.fanouts_of(edge_set.type[1])[depth]
            sampled = count * min(fanout, mean_degree)
            edges += sampled
            sources[edge_set.src.type] += sampled
    if samples_in_time(graph, plan.targets is not None):  # each seed has its own tree, so no node is shared
        return edges, sources
    distinct = {}
    for node_type, draws in sources.items():
        population = max(graph.node_sets[node_type].num_nodes, 1)
        distinct[node_type] = -population * math.expm1(-draws / population)
    return edges, distinct
