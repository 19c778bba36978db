"""Makes a recommender of a trained link model: fits its pair head, chooses the best rule, and scores it as served.

Every function is a collective.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from partitioning.formats.manifest import Ranking, Scores
from partitioning.formats.time_units import DAY, to_seconds
from partitioning.io import log
from pipeline.nn.matmul_backends import backend_for_pairs, using_backend
from pipeline.nn.model import Model
from pipeline.reports.evidence import Evidence, Period
from pipeline.reports.recommendation_scores import NEW_RECALL, RECALL, Tally
from pipeline.search import ranker as rules
from pipeline.search.interactions import Interactions
from pipeline.search.pair_head import FOLDS, Lists, PairHead, pair_inputs
from pipeline.search.ranker import Ranker, default_ranking, pairs_recur
from pipeline.training.run import TrainingRun
from pipeline.workflows.held_out_lists import ScoredBatch, held_out_batches, scores_repeats
from pipeline.workflows.list_evidence import compare_with_best, example_lists, held_out_periods

_MOST_VALIDATION_SOURCES = 8_192  # whose candidates are all in memory at once
_FEWEST_SOURCES_PER_FOLD = 10  # with a hit among their candidates; with fewer, no head is fitted
# Of `Ranking.new_spacing`, the preferred first. The last puts destinations without edges after all others.
_SPACINGS = (5, 10, 20, 1, 100_000)
_COST_OF_NEW = 0.02  # the share of recall that may be given up, so that such a destination can get its first edges


@dataclass(frozen=True)
class FittedRanking:
    """What the model's folder keeps of it. Without a `ranking`, the model is not one of links."""

    ranking: Ranking | None = None
    head: PairHead | None = None
    by_split: dict[str, Scores] = field(default_factory=dict)
    baselines: dict[str, Scores] = field(default_factory=dict)  # on the test, or else on validation
    num_sources: int = 0  # that those were scored on
    evidence: Evidence = field(default_factory=Evidence)

    def added_to(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Returns some fields of `ModelManifest` with its own, whose scores join any others of the same split."""
        scores = {split: scores | (fields[split] or {}) for split, scores in self.by_split.items()}
        rows = {name: {"test": self.num_sources} for name in self.baselines} | fields["report_rows"]
        return fields | scores | {"ranking": self.ranking, "baselines": self.baselines, "report_rows": rows}


class _Served(NamedTuple):
    """What `_served_scores` has found."""

    of_rankers: list[Scores]
    by_rule: dict[str, Scores]  # of the baselines
    num_sources: int
    published: Tally  # of the first ranker
    plain: dict[str, Tally]  # of each baseline's rule


@torch.no_grad()
def fit_ranking(run: TrainingRun, model: Model) -> FittedRanking:
    if run.spec.objective != "link":
        return FittedRanking()
    worker = run.worker
    edge_set = worker.graph.predicted(run.task.relation)
    held_out = run.task.split.held_out
    training_view = held_out["val"].view if "val" in held_out else run.task.split.training_view
    ranking = default_ranking(Interactions(worker.graph, edge_set, training_view, worker.cache))
    ranking = replace(ranking, period=_last_period(run) if edge_set.timed else 0.0)
    ranker = Ranker(ranking, None, edge_set.timed, places_new=worker.graph.describes_without(edge_set))
    if edge_set.timed and "test" in held_out:
        before_test = Interactions(worker.graph, edge_set, held_out["test"].view, worker.cache, ranking.span)
        ranker = replace(ranker, ranking=replace(ranking, repeat_share=before_test.repeat_share))
    by_rule: dict[str, Scores] = {}
    by_split: dict[str, Scores] = {}
    num_sources = 0
    sources_by_split = {}
    evidence = Evidence(metric=RECALL)
    with using_backend(backend_for_pairs(edge_set.src.num_nodes * edge_set.dst.num_nodes, worker.cache)):
        if "val" in held_out:
            batches = list(held_out_batches(run, model, ranker, held_out["val"], _MOST_VALIDATION_SOURCES))
            num_sources = worker.group.total(sum(len(batch.folds) for batch in batches))
            if num_sources:
                ranker = replace(ranker, head=_fit_head(run, batches, edge_set.timed))
                ranker = _choose_rules(run, ranker, batches)
                ranker, by_split["val"] = _choose_spacing(run, ranker, batches)
                by_rule = ranker.ranking.val
                sources_by_split["val"] = num_sources
                if run.spec.report and "test" not in held_out:
                    _, evidence = _score_for_report(run, ranker, iter(batches), is_validation=True)
            del batches
            run.clock.lap("pair head")
        baselines = _baseline_rules(ranker) if run.spec.report else {}
        if "test" in held_out:
            test_batches = held_out_batches(run, model, ranker, held_out["test"])
            tested, evidence = _score_for_report(run, ranker, test_batches, is_validation=False)
            if tested.num_sources:
                by_rule = tested.by_rule
                num_sources = tested.num_sources
                by_split["test"] = tested.of_rankers[0]
                sources_by_split["test"] = num_sources
            run.clock.lap("recommendations")
    _log_choice(ranker)
    baseline_scores = {name: by_rule[rule] for name, rule in baselines.items() if num_sources}
    splits = held_out_periods(run, sources_by_split)
    periods = [Period(split, rows, by_split[split][RECALL]) for split, rows in splits.items() if rows.first]
    evidence = replace(evidence, splits=splits, periods=periods)
    return FittedRanking(ranker.ranking, ranker.head, by_split, baseline_scores, num_sources, evidence)


def _score_for_report(
    run: TrainingRun, ranker: Ranker, batches: Iterator[ScoredBatch], is_validation: bool
) -> tuple[_Served, Evidence]:
    """Scores the published lists, and with a report any baselines too."""
    baselines = _baseline_rules(ranker) if run.spec.report else {}
    first_batches = list(itertools.islice(batches, 1))
    served = _served_scores(run, [ranker], itertools.chain(first_batches, batches), is_validation, baselines.values())
    if not run.spec.report:
        return served, Evidence()
    group = run.worker.group
    recalls = {name: served.plain[rule].recalls(group) for name, rule in baselines.items()}
    comparison = compare_with_best(served.published.recalls(group), recalls)
    lists = example_lists(run, ranker, first_batches[0]) if first_batches and group.rank == 0 else []
    return served, Evidence(metric=RECALL, comparison=comparison, lists=lists)


def _last_period(run: TrainingRun) -> float:
    """Returns how long the period is that the test scores are of, or else those of validation."""
    timeline = run.spec.graph.manifest.timeline
    starts = [pairs.view.before for pairs in run.task.split.held_out.values() if pairs.view.before is not None]
    if not timeline or not starts:
        return 0.0
    last = min(timeline.latest, timeline.end)
    delay = run.spec.graph.predicted(run.task.relation).delay  # of an edge that is dated by the day
    if not timeline.unit:
        return last + delay - max(starts)
    return to_seconds(last, timeline.unit) - to_seconds(max(starts), timeline.unit) + (DAY if delay else 0)


def _fit_head(run: TrainingRun, batches: list[ScoredBatch], timed: bool) -> PairHead | None:
    """The first worker fits it to all workers' sources that have a hit."""
    own_lists = []
    for candidates, outcome, folds, *_ in batches:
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


def _choose_rules(run: TrainingRun, ranker: Ranker, batches: list[ScoredBatch]) -> Ranker:
    """Returns the ranker with the rules that are best on validation, and with every rule's scores."""
    popular = rules.POPULARITY if ranker.timed else rules.POPULARITY[-1:]
    by_rule = _validation_scores(run, ranker, batches, popular)
    # The other baselines fill up their lists with what is popular.
    ranker = replace(ranker, ranking=replace(ranker.ranking, popular_rule=_best(by_rule, RECALL)))
    others = [rules.COSINE, rules.ITEM_COSINE, *(rules.BUY_AGAIN if scores_repeats(ranker) else ())]
    if ranker.head:
        others.insert(0, rules.PAIR_HEAD)
    by_rule = _validation_scores(run, ranker, batches, others) | by_rule
    rule_for_new = _best(by_rule, NEW_RECALL if scores_repeats(ranker) else RECALL)
    ranking = replace(ranker.ranking, rule=_best(by_rule, RECALL), rule_for_new=rule_for_new, val=by_rule)
    return replace(ranker, ranking=ranking)


def _choose_spacing(run: TrainingRun, ranker: Ranker, batches: list[ScoredBatch]) -> tuple[Ranker, Scores]:
    """Decides how many places may go to destinations without edges. Also returns the scores as it will be served."""
    has_new = any(bool((batch.candidates.is_new & batch.candidates.is_valid).any()) for batch in batches)
    spacings = _SPACINGS if ranker.places_new and run.worker.group.total(has_new) else _SPACINGS[:1]
    rankers = [replace(ranker, ranking=replace(ranker.ranking, new_spacing=spacing)) for spacing in spacings]
    tried = list(zip(rankers, _served_scores(run, rankers, batches, is_validation=True).of_rankers, strict=True))
    recalls = [scores[RECALL] or 0 for _, scores in tried]
    of_baselines = [scores[RECALL] or 0 for rule, scores in ranker.ranking.val.items() if rule != rules.PAIR_HEAD]
    enough = min(max((1 - _COST_OF_NEW) * max(recalls), *of_baselines), max(recalls))
    return next(found for found, recall in zip(tried, recalls, strict=True) if recall >= enough)


def _best(by_rule: dict[str, Scores], metric: str) -> str:
    """Where recalls are equal, as in a catalogue of under 20, the order within the list decides, and then the first."""
    return max(by_rule, key=lambda rule: (round(by_rule[rule][metric] or 0, 9), by_rule[rule]["ndcg_at_20"] or 0))


def _validation_scores(
    run: TrainingRun, ranker: Ranker, batches: list[ScoredBatch], names: Iterable[str]
) -> dict[str, Scores]:
    """Returns the metrics of some rules, as they are."""
    return _served_scores(run, [ranker], batches, is_validation=True, baselines=names).by_rule


def _served_scores(
    run: TrainingRun,
    rankers: list[Ranker],
    batches: Iterable[ScoredBatch],
    is_validation: bool = False,
    baselines: Iterable[str] = (),
) -> _Served:
    """Scores the published lists of some rankers, which differ only in their spacing, and any `baselines`."""
    ranking = rankers[0].ranking
    served_rules = list(dict.fromkeys([ranking.rule, ranking.rule_for_new]))
    has_repeats = scores_repeats(rankers[0])
    served = [{rule: Tally(has_repeats) for rule in served_rules} for _ in rankers]
    plain = {rule: Tally(has_repeats) for rule in baselines}
    num_sources = 0
    for candidates, outcome, folds, *_ in batches:
        num_sources += len(folds)
        for rule in dict.fromkeys([*served_rules, *plain]):
            # On its own validation, the pair head scores each source by the network that has not seen it.
            scores = rankers[0].scores(candidates, rule, folds if is_validation else None)
            if rule in plain:
                plain[rule].add(scores, candidates, outcome)
            for ranker, tallies in zip(rankers, served, strict=True):
                if rule in tallies:
                    tallies[rule].add(ranker.with_new_placed(scores, candidates), candidates, outcome)

    group = run.worker.group
    of_rankers = []
    for tallies in served:
        metrics = tallies[ranking.rule].scores(group)
        if has_repeats:
            metrics[NEW_RECALL] = tallies[ranking.rule_for_new].scores(group).get(NEW_RECALL)
        of_rankers.append(metrics)
    by_rule = {rule: tally.scores(group) for rule, tally in plain.items()}
    return _Served(of_rankers, by_rule, group.total(num_sources), served[0][ranking.rule], plain)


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
