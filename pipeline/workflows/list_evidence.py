"""Collects what the report of a recommender shows: a few sources' lists, and how it compares with the best baseline."""

import numpy as np
import torch

from partitioning.formats.graph import NodeSet, text_column
from partitioning.tables.ids import as_json
from pipeline.reports.evidence import Comparison, ExampleList, Rows
from pipeline.reports.intervals import compare_means
from pipeline.reports.recommendation_scores import RECALL
from pipeline.search.ranker import Ranker
from pipeline.training.run import TrainingRun
from pipeline.workflows.held_out_lists import ScoredBatch, scores_repeats

_EXAMPLES = 4
_ITEMS = 5
_LONGEST_TITLE = 40


def example_lists(run: TrainingRun, ranker: Ranker, batch: ScoredBatch) -> list[ExampleList]:
    """Returns the lists of a batch's first sources. Those are in the order of their id hashes, and so a fair sample."""
    edge_set = run.worker.graph.predicted(run.task.relation)
    is_cold = torch.zeros(len(batch.sources), dtype=torch.bool)
    top = ranker.top_k(batch.candidates, _ITEMS, scores_repeats(ranker), is_cold)
    examples = []
    for row, source in enumerate(batch.sources[:_EXAMPLES]):
        pairs = batch.interactions.of_sources(source[None])
        latest = pairs.partners.indices[pairs.ages[:, 1].argsort(stable=True)[:_ITEMS]]
        listed = top.rows[row][top.scores[row].isfinite()]
        is_hit = torch.isin(listed, batch.candidates.rows[row][batch.outcome.is_hit[row]])
        (name,) = _names(edge_set.src, source[None].numpy())
        recommended = zip(_names(edge_set.dst, batch.destinations[listed].numpy()), is_hit.tolist(), strict=True)
        examples.append(ExampleList(name, _names(edge_set.dst, latest.numpy()), list(recommended)))
    return examples


def _names(node_set: NodeSet, nodes: np.ndarray) -> list[str]:
    """Returns the ids of some nodes, each with the start of any text that it has."""
    distinct, places = np.unique(nodes, return_inverse=True)
    names = [str(as_json(node_id)) for node_id in node_set.take(distinct, "id")]
    for column in node_set.text_columns[:1]:
        texts = node_set.take(distinct, text_column(column)).to_pylist()
        names = [f"{name} {text[:_LONGEST_TITLE]}" if text else name for name, text in zip(names, texts, strict=True)]
    return [names[place] for place in places]


def compare_with_best(ours: np.ndarray, by_baseline: dict[str, np.ndarray]) -> Comparison | None:
    """Takes each source's recall. The cosine of our own embeddings is no baseline here."""
    others = {name: recalls for name, recalls in by_baseline.items() if name != "embeddings"}
    if not others or not len(ours):
        return None
    best = max(others, key=lambda name: others[name].mean())
    return compare_means(RECALL, ours, best, others[best])


def held_out_periods(run: TrainingRun, num_sources: dict[str, int]) -> dict[str, Rows]:
    """Returns the number of sources that each held-out split has scored, with any dates."""
    timeline = run.spec.graph.manifest.timeline
    starts = {split: held_out.view.before for split, held_out in run.task.split.held_out.items()}
    periods = {}
    for split, count in num_sources.items():
        start = starts[split]
        periods[split] = Rows(count)
        if timeline and start is not None:
            end = starts.get("test") if split == "val" else None
            last = min(timeline.latest, timeline.end)
            if end is not None:  # the period stops short of it
                last = timeline.shifted(end, -1) if timeline.unit else end
            periods[split] = Rows(count, timeline.show_day(start), timeline.show_day(last))
    return periods
