"""The baseline that users have without us: boosted trees on a node's features, its neighbours' means and their number.

The trees get the model's split, and what the model knows of times, history, edge features and neighbours' labels.
Their rows, columns, leaves and rounds are as many as the budget allows.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from partitioning.formats.graph import TEST, TRAIN, VAL
from partitioning.formats.types import EdgeType
from pipeline import kernels
from pipeline.config.sizing import MAX_BASELINE_VALUES
from pipeline.encoders.column_encoder import Stage
from pipeline.heads.labels import LabelKind, Numbers
from pipeline.nn.model import Model
from pipeline.reports.boosting import LARGEST, SMALLEST, affordable_size, boosted_numbers, boosted_probabilities
from pipeline.reports.budget import Budget
from pipeline.reports.thinning import thin, unthinned
from pipeline.runtime.times import VISIBLE
from pipeline.sampling.batches import Batches
from pipeline.sampling.minibatch import MiniBatch, RandomKeys
from pipeline.sampling.query import Query
from pipeline.stores import Seeds, Store, Worker
from pipeline.stores.seeds import PairSeeds
from pipeline.tasks.subsets import NumberedSeeds, take_evenly

_FEWEST_ROWS = 2000  # of a split, however wide they are
_FEWEST_NEIGHBOURS = 25
_MOST_NEIGHBOURS = 4096  # a node with more than the budget allows has its mean from a sample
_SECONDS_PER_EDGE = 2e-8
_SECONDS_PER_READ_VALUE = 1.5e-10


@dataclass(frozen=True)
class TreeBaseline:
    """The rows and the labels of each split, on the first worker."""

    kind: LabelKind
    rows: dict[int, np.ndarray]
    truth: dict[int, np.ndarray]
    budget: Budget
    class_factors: np.ndarray | None = None  # of the training rows, as in `Thinned`
    is_median: bool = False  # whether the model predicts a number's median, and not its mean

    @classmethod
    def gather(
        cls, worker: Worker, model: Model, kind: LabelKind, splits: Mapping[int, tuple[Store, Seeds]], budget: Budget
    ) -> Self:
        """Reads some of each split's labelled seeds, from the store that goes with it. A collective."""
        group = worker.group
        num_edge_types = len(worker.graph.edge_sets)
        in_feats = max(len(encoder.baseline_columns()) for encoder in model.encoders.values()) or 1
        totals = {split: group.total(len(seeds)) for split, (_, seeds) in splits.items()}
        history_width = sum(encoder.width(Stage.HISTORY) for encoder in model.encoders.values())
        num_ends = 2 if model.pairs else 1
        counts = _affordable_rows(kind, totals, num_ends * (in_feats * (1 + num_edge_types) + history_width), budget)
        seconds_per_edge = _SECONDS_PER_EDGE + _SECONDS_PER_READ_VALUE * in_feats
        affordable_fanout = int(budget.neighbour_means / (sum(counts.values()) * num_edge_types * seconds_per_edge))
        fanout = min(max(affordable_fanout, _FEWEST_NEIGHBOURS), _MOST_NEIGHBOURS)
        kept = slice(None) if group.rank == 0 else slice(0)
        rows = {}
        truth = {}
        class_factors = {}
        for split, (store, seeds) in splits.items():
            if not counts[split]:
                continue
            if split == TEST:
                places = take_evenly(torch.arange(len(seeds)), counts[split], group)
            else:
                places, class_factors[split] = thin(seeds.known_labels, kind, counts[split], group)
            chosen = seeds[places]
            rows[split] = _read_examples(worker, model, store, chosen, fanout)[kept]
            truth[split] = group.all_gather(chosen.known_labels).numpy()[kept]
        return cls(kind, rows, truth, budget, class_factors.get(TRAIN), model.layers.settings.metric == "mae")

    def predictions(self) -> np.ndarray | None:
        """Fits the trees, and predicts the test rows. Returns None if there is nothing to fit or to score."""
        if not len(self.truth.get(TEST, ())):
            return None
        num_rows, num_columns = self.rows[TRAIN].shape
        if not num_columns or len(np.unique(self.truth[TRAIN], axis=0)) < 2:
            return None
        size = affordable_size(self.kind, num_rows, num_columns, self.budget.fitting_trees, keeps_rows=True)
        if isinstance(self.kind, Numbers):
            predictions = boosted_numbers(self.rows, self.truth, size, self.is_median)
        elif self.kind.multilabel:
            columns = []
            for label in range(len(self.kind.names)):
                flags = {split: truth[:, label] for split, truth in self.truth.items()}
                columns.append(boosted_probabilities(self.rows, flags, size, 2)[:, 1])
            predictions = np.stack(columns, 1)
        else:
            probabilities = boosted_probabilities(self.rows, self.truth, size, len(self.kind.names))
            predictions = unthinned(probabilities, self.class_factors)
        return predictions


def _affordable_rows(kind: LabelKind, totals: dict[int, int], width: int, budget: Budget) -> dict[int, int]:
    """Returns how many of each split's rows are read, given how many there are."""
    most = min(max(MAX_BASELINE_VALUES // width, _FEWEST_ROWS), LARGEST.rows)
    num_train = affordable_size(kind, min(totals[TRAIN], most), width, budget.fitting_trees).rows
    num_val = min(totals[VAL], most, max(num_train // 2, SMALLEST.rows))
    return {TRAIN: num_train, VAL: num_val, TEST: min(totals[TEST], most)}


def _read_examples(worker: Worker, model: Model, store: Store, seeds: Seeds, fanout: int) -> np.ndarray:
    """Returns a row for each of all workers' seeds. A pair's has those of its two ends, and its own history."""
    if not isinstance(seeds, PairSeeds):
        return _read_rows(worker, model, store, seeds, fanout)
    parts = [_read_rows(worker, model, store, end, fanout, seeds.exclude) for end in seeds.ends()]
    if seeds.pair_history is not None:
        parts.append(worker.group.all_gather(seeds.pair_history).numpy())
    return np.hstack(parts)


def _read_rows(
    worker: Worker, model: Model, store: Store, seeds: Seeds, fanout: int, exclude: tuple[EdgeType, ...] = ()
) -> np.ndarray:
    """Returns the rows of all workers' seeds, in their order. A collective."""
    first, _ = worker.group.position(len(seeds))
    seeds = NumberedSeeds(**vars(seeds), numbers=torch.arange(first, first + len(seeds)))
    loader = model.layers.loader(store)
    fanouts = {
        name: loader.fanouts[name][-1:] if edge_set.timed else (min(fanout, max(store.max_degrees[name], 1)),)
        for name, edge_set in worker.graph.edge_sets.items()
    }
    loader = replace(
        loader, fanouts=fanouts, averages_outer_hop=True, shuffles_neighbours=False, drops_empty_rows=False
    )

    def without_own_edges(_store: Store, ends: Seeds, _keys: RandomKeys) -> Query:
        return Query((replace(ends.bare(), excluded_edges=ends.excluded_edges),), exclude=exclude)

    loader = replace(loader, nodes_to_embed=without_own_edges)
    batches = Batches(store, seeds, 512, ("trees",), shuffle=True)
    found = [_columns(model, loader.load(batches[step])) for step in range(len(batches))]
    assert isinstance(batches.seeds, NumberedSeeds)
    return batches.seeds.gather_in_order(torch.cat(found), worker.group).numpy()


def _columns(model: Model, batch: MiniBatch) -> Tensor:
    """Returns a row for each seed of a batch of one averaged hop."""
    seeds = batch.seeds
    parts = [batch.loss_weights.new_empty(len(batch.loss_weights), 0)]
    for node_type, rows in batch.features.items():
        parts.append(kernels.dense(rows)[:, model.encoders[node_type].baseline_columns()])
    for (src, _, _), rows in (batch.neighbour_means or {}).items():
        parts.append(kernels.dense(rows)[:, model.encoders[src].baseline_columns()])
    if seeds.node_type in batch.ages:
        parts.append(model.encoders[seeds.node_type].known_ages(batch.ages[seeds.node_type]))
    if seeds.neighbour_labels is not None:
        parts.append(seeds.neighbour_labels)
    parts += batch.history.values()
    for edge_type, block in batch.blocks[0].items():
        if model.edges and edge_type in model.edges.of_type:
            inputs = model.edges.of_type[edge_type](block.edata).inputs
            if inputs is not None:
                parts.append((inputs * kernels.mean_coefficients(block)[:, :, None]).sum(1))
        parts.append(block.edata[VISIBLE][:, :1] if VISIBLE in block.edata else block.counts[:, None])
    return torch.cat([part.float() for part in parts], 1).cpu()
