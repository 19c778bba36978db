"""The candidates that `recommend` would have had when a held-out period began, and which of them came true.

Every worker has all destinations' embeddings, and takes a part of the sources. Every function is a collective.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from partitioning.formats.graph import ID_HASH
from pipeline.inference.predictor import Predictor
from pipeline.inference.shards import ShardedSource
from pipeline.nn.model import Model
from pipeline.reports.recommendation_scores import LONGEST_LIST, Outcome
from pipeline.runtime.hashing import below, mix
from pipeline.sampling.query import Query
from pipeline.search.exact import TopK, exact_top_k
from pipeline.search.interactions import Interactions
from pipeline.search.pair_head import FOLDS
from pipeline.search.ranker import Ranker, pairs_recur
from pipeline.search.retrieval import Candidates, Catalogue, Retriever, Sources
from pipeline.stores import Seeds
from pipeline.tasks.subsets import own_seeds
from pipeline.tasks.task import HeldOut
from pipeline.training.run import TrainingRun


class ScoredBatch(NamedTuple):
    candidates: Candidates
    outcome: Outcome
    folds: Tensor
    sources: Tensor  # their nodes
    destinations: Tensor  # the node of each row of the catalogue
    interactions: Interactions


def scores_repeats(ranker: Ranker) -> bool:
    """Without times, nothing says which of a pair's edges came later, so only new pairs can be held out."""
    return ranker.timed and pairs_recur(ranker.ranking)


def held_out_batches(
    run: TrainingRun, model: Model, ranker: Ranker, held_out: HeldOut, most_sources: float = math.inf
) -> Iterator[ScoredBatch]:
    """Yields this worker's part of the scored sources, with the candidates that `recommend` would have had for them.

    A source that has no edge by then is not scored, since nobody would have known of it.
    """
    worker = run.worker
    group = worker.group
    edge_set = worker.graph.predicted(run.task.relation)
    interactions = Interactions(worker.graph, edge_set, held_out.view, worker.cache, ranker.ranking.span)
    pairs = group.all_gather(held_out.pairs).sort().values
    earlier_pairs = group.all_gather(held_out.earlier_pairs).sort().values
    is_repeat = _is_among(pairs, earlier_pairs)
    if not scores_repeats(ranker):
        pairs = pairs[~is_repeat]
        is_repeat = is_repeat[~is_repeat]
    nodes = (pairs >> 32).unique()
    nodes = nodes[interactions.source_degrees(nodes) > 0]
    nodes = nodes[:: max(math.ceil(len(nodes) / most_sources), 1)].contiguous()
    sources, catalogue, id_hashes = _embed(run, model, held_out, nodes)

    own = slice(len(nodes) * group.rank // group.size, len(nodes) * (group.rank + 1) // group.size)
    sources = sources[own]
    folds = below(mix(id_hashes[own]), FOLDS)
    num_new = _count_by_source(pairs[~is_repeat], sources.nodes)
    num_repeats = _count_by_source(pairs[is_repeat], sources.nodes)
    retrieve = Retriever(catalogue, interactions, LONGEST_LIST, include_linked=scores_repeats(ranker))
    for rows, candidates in retrieve(sources):
        keys = sources.nodes[rows, None] << 32 | catalogue.nodes[candidates.rows]
        if not edge_set.timed:  # the test's sources have had their validation pairs too
            candidates = candidates.only(~_is_among(keys, earlier_pairs))
        is_hit = _is_among(keys, pairs) & candidates.is_valid
        outcome = Outcome(is_hit, num_new[rows], num_repeats[rows])
        yield ScoredBatch(candidates, outcome, folds[rows], sources.nodes[rows], catalogue.nodes, interactions)


def _embed(run: TrainingRun, model: Model, held_out: HeldOut, nodes: Tensor) -> tuple[Sources, Catalogue, Tensor]:
    """Returns some sorted sources, the destinations that could be recommended by then, and the sources' id hashes."""
    worker = run.worker
    group = worker.group
    edge_set = worker.graph.predicted(run.task.relation)
    src_span = worker.books[edge_set.src.type].own_span
    dst_span = worker.books[edge_set.dst.type].own_span
    # A destination that is known by its edges alone would be in the graph only because it is about to get one.
    exists = worker.edges.has_edges(edge_set.dst, held_out.view)
    if worker.graph.manifest.node_types[edge_set.dst.type].has_features:
        exists[:] = True
    own_sources = own_seeds(edge_set.src.type, nodes, src_span)
    own_destinations = Seeds(edge_set.dst.type, exists.nonzero().flatten() + dst_span.start)

    predictor = Predictor(model, ShardedSource(worker, held_out.view, run.spec.settings.precision))
    prediction = predictor.predict(Query((own_sources,)), Query((own_destinations,)))
    z_src = group.all_gather(prediction.embeddings(end_index=0).float().cpu())
    z_dst = group.all_gather(prediction.embeddings(end_index=1).float().cpu())
    destinations = group.all_gather(own_destinations.nodes)
    id_hashes = group.all_gather(worker.read_column(edge_set.src, ID_HASH)[own_sources.nodes - src_span.start])

    def search(vectors: Tensor, excluded: Tensor, k: int) -> TopK:
        return exact_top_k(vectors, z_dst, excluded, k, worker.device)

    own_rows = torch.full_like(nodes, -1)
    if edge_set.src is edge_set.dst:
        own_rows = torch.searchsorted(destinations, nodes)
    return Sources(z_src, nodes, own_rows), Catalogue(z_dst, destinations, search), id_hashes


def _is_among(keys: Tensor, sorted_keys: Tensor) -> Tensor:
    if not len(sorted_keys):
        return torch.zeros_like(keys, dtype=torch.bool)
    return sorted_keys[torch.searchsorted(sorted_keys, keys).clamp_(max=len(sorted_keys) - 1)] == keys


def _count_by_source(sorted_pairs: Tensor, sources: Tensor) -> Tensor:
    return torch.searchsorted(sorted_pairs, (sources + 1) << 32) - torch.searchsorted(sorted_pairs, sources << 32)
