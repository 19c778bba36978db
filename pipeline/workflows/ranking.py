"""Makes a recommender of a trained link model: fits its pair head, chooses the best rule, and scores it as served.

Every worker has all destinations' embeddings, and takes a part of the sources. Every function is a collective.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from partitioning.formats.graph import ID_HASH
from partitioning.formats.manifest import Ranking, Scores
from partitioning.io import log
from pipeline.inference.predictor import Predictor
from pipeline.inference.shards import ShardedSource
from pipeline.nn.matmul_backends import backend_for_pairs, using_backend
from pipeline.nn.model import Model
from pipeline.reports.recommendation_scores import LONGEST_LIST, NEW_RECALL, RECALL, Outcome, Tally
from pipeline.runtime.hashing import below, mix
from pipeline.sampling.query import Query
from pipeline.search import ranker as rules
from pipeline.search.exact import TopK, exact_top_k
from pipeline.search.interactions import Interactions
from pipeline.search.pair_head import FOLDS, Lists, PairHead, pair_inputs
from pipeline.search.ranker import Ranker, default_ranking, pairs_recur
from pipeline.search.retrieval import Candidates, Catalogue, Retriever, Sources
from pipeline.stores import Seeds
from pipeline.tasks.subsets import own_seeds
from pipeline.tasks.task import HeldOut
from pipeline.training.run import TrainingRun

_MOST_VALIDATION_SOURCES = 8_192  # whose candidates are all in memory at once
_FEWEST_SOURCES_PER_FOLD = 10  # with a hit among their candidates; with fewer, no head is fitted


@dataclass(frozen=True)
class FittedRanking:
    """What the model's folder keeps of it. Without a `ranking`, the model is not one of links."""

    ranking: Ranking | None = None
    head: PairHead | None = None
    by_split: dict[str, Scores] = field(default_factory=dict)
    baselines: dict[str, Scores] = field(default_factory=dict)  # on the test, or else on validation
    num_sources: int = 0  # that those were scored on

    def added_to(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Returns some fields of `ModelManifest` with its own, whose scores join any others of the same split."""
        scores = {split: scores | (fields[split] or {}) for split, scores in self.by_split.items()}
        rows = {name: {"test": self.num_sources} for name in self.baselines} | fields["report_rows"]
        return fields | scores | {"ranking": self.ranking, "baselines": self.baselines, "report_rows": rows}


class _Batch(NamedTuple):
    candidates: Candidates
    outcome: Outcome
    folds: Tensor


@torch.no_grad()
def fit_ranking(run: TrainingRun, model: Model) -> FittedRanking:
    if run.spec.objective != "link":
        return FittedRanking()
    worker = run.worker
    edge_set = worker.graph.predicted(run.task.relation)
    held_out = run.task.split.held_out
    training_view = held_out["val"].view if "val" in held_out else run.task.split.training_view
    ranking = default_ranking(Interactions(worker.graph, edge_set, training_view, worker.cache))
    ranker = Ranker(ranking, None, edge_set.timed, places_new=worker.graph.describes_without(edge_set))
    by_rule: dict[str, Scores] = {}
    by_split: dict[str, Scores] = {}
    num_sources = 0
    with using_backend(backend_for_pairs(edge_set.src.num_nodes * edge_set.dst.num_nodes, worker.cache)):
        if "val" in held_out:
            batches = list(_batches(run, model, ranker, held_out["val"], _MOST_VALIDATION_SOURCES))
            ranker = replace(ranker, head=_fit_head(run, batches, edge_set.timed))
            ranker, by_rule, num_sources = _choose_rules(run, ranker, batches)
            del batches
            if num_sources:
                by_split["val"] = _as_served(ranker.ranking, by_rule)
            run.clock.lap("pair head")
        baselines = _baseline_rules(ranker) if run.spec.report else {}
        if "test" in held_out:
            wanted = {ranker.ranking.rule, ranker.ranking.rule_for_new, *baselines.values()}
            tested, num_tested = _score(run, ranker, _batches(run, model, ranker, held_out["test"]), sorted(wanted))
            if num_tested:
                by_rule = tested
                num_sources = num_tested
                by_split["test"] = _as_served(ranker.ranking, by_rule)
            run.clock.lap("recommendations")
    _log_choice(ranker)
    baseline_scores = {name: by_rule[rule] for name, rule in baselines.items() if num_sources}
    return FittedRanking(ranker.ranking, ranker.head, by_split, baseline_scores, num_sources)


def _scores_repeats(ranker: Ranker) -> bool:
    """Without times, nothing says which of a pair's edges came later, so only new pairs can be held out."""
    return ranker.timed and pairs_recur(ranker.ranking)


def _batches(
    run: TrainingRun, model: Model, ranker: Ranker, held_out: HeldOut, most_sources: float = math.inf
) -> Iterator[_Batch]:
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
    if not _scores_repeats(ranker):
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
    retrieve = Retriever(catalogue, interactions, LONGEST_LIST, include_linked=_scores_repeats(ranker))
    for rows, candidates in retrieve(sources):
        keys = sources.nodes[rows, None] << 32 | catalogue.nodes[candidates.rows]
        if not edge_set.timed:  # the test's sources have had their validation pairs too
            candidates = candidates.only(~_is_among(keys, earlier_pairs))
        is_hit = _is_among(keys, pairs) & candidates.is_valid
        yield _Batch(candidates, Outcome(is_hit, num_new[rows], num_repeats[rows]), folds[rows])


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


def _fit_head(run: TrainingRun, batches: list[_Batch], timed: bool) -> PairHead | None:
    """The first worker fits it to all workers' sources that have a hit."""
    own_lists = []
    for candidates, outcome, folds in batches:
        is_valid = candidates.is_valid & ~candidates.is_new
        gains = (outcome.is_hit & is_valid) / (outcome.num_new + outcome.num_repeats)[:, None]
        has_hit = gains.any(1)
        own_lists.append(Lists(*(part[has_hit] for part in (pair_inputs(candidates, timed), is_valid, gains, folds))))
    group = run.worker.group
    parts = [part for of_worker in group.all_gather_object(own_lists) for part in of_worker]
    if not parts:
        return None
    lists = Lists.joined(parts)
    if lists.folds.bincount(minlength=FOLDS).min() < _FEWEST_SOURCES_PER_FOLD:
        return None
    data = PairHead.fit(lists, run.spec.settings.seed).to_bytes() if group.rank == 0 else b""
    return PairHead.from_bytes(group.all_gather_object(data)[0])


def _choose_rules(run: TrainingRun, ranker: Ranker, batches: list[_Batch]) -> tuple[Ranker, dict[str, Scores], int]:
    """Returns the ranker with the rules that are best on validation, every rule's scores, and the number of sources."""
    by_rule, num_sources = _score(run, ranker, batches, rules.POPULARITY if ranker.timed else rules.POPULARITY[-1:])
    if not num_sources:
        return ranker, {}, 0
    # The other baselines fill up their lists with what is popular.
    ranker = replace(ranker, ranking=replace(ranker.ranking, popular_rule=_best(by_rule, RECALL)))
    others = [rules.COSINE, rules.ITEM_COSINE, *(rules.BUY_AGAIN if _scores_repeats(ranker) else ())]
    if ranker.head:
        others.insert(0, rules.PAIR_HEAD)
    by_rule = _score(run, ranker, batches, others, is_validation=True)[0] | by_rule
    rule_for_new = _best(by_rule, NEW_RECALL if _scores_repeats(ranker) else RECALL)
    ranking = replace(ranker.ranking, rule=_best(by_rule, RECALL), rule_for_new=rule_for_new, val=by_rule)
    return replace(ranker, ranking=ranking), by_rule, num_sources


def _best(by_rule: dict[str, Scores], metric: str) -> str:
    """Where recalls are equal, as in a catalogue of under 20, the order within the list decides, and then the first."""
    return max(by_rule, key=lambda rule: (round(by_rule[rule][metric] or 0, 9), by_rule[rule]["ndcg_at_20"] or 0))


def _score(
    run: TrainingRun, ranker: Ranker, batches: Iterable[_Batch], names: Sequence[str], is_validation: bool = False
) -> tuple[dict[str, Scores], int]:
    """Returns the scores of some rules, and the number of sources."""
    tallies = {rule: Tally(_scores_repeats(ranker)) for rule in names}
    num_sources = 0
    for candidates, outcome, folds in batches:
        num_sources += len(folds)
        for rule, tally in tallies.items():
            tally.add(ranker.scores(candidates, rule, folds if is_validation else None), candidates, outcome)
    group = run.worker.group
    return {rule: tally.scores(group) for rule, tally in tallies.items()}, group.total(num_sources)


def _as_served(ranking: Ranking, by_rule: dict[str, Scores]) -> Scores:
    scores = dict(by_rule[ranking.rule])
    if NEW_RECALL in scores:
        scores[NEW_RECALL] = by_rule[ranking.rule_for_new][NEW_RECALL]
    return scores


def _baseline_rules(ranker: Ranker) -> dict[str, str]:
    """Returns each baseline's rule by the baseline's name. One with a half-life has the best on validation."""
    found = {"embeddings": rules.COSINE, "popularity": ranker.ranking.popular_rule, "item_cosine": rules.ITEM_COSINE}
    buy_again = {rule: scores for rule, scores in ranker.ranking.val.items() if rule in rules.BUY_AGAIN}
    if buy_again:
        found["buy_again"] = _best(buy_again, RECALL)
    return found


def _log_choice(ranker: Ranker) -> None:
    ranking = ranker.ranking
    if pairs_recur(ranking):
        log.info(f"{ranking.repeat_share:.0%} of the edges repeat an earlier pair, so repeats will be recommended too.")
        if not ranker.timed:
            log.warning(
                "Pairs recur, but without times nothing says which came back, so the scores are of new pairs alone. "
                "If the table has times, give --time-column."
            )
    if ranking.rule not in (rules.PAIR_HEAD, rules.COSINE):
        log.warning(
            f"The baseline {ranking.rule} beats the model on validation, so recommendations will be ranked by it. "
            "More edges, or another --temperature, may change that."
        )
