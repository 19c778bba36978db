"""The few columns that raise each of many nodes' predictions most, by integrated gradients in batches.

Unlike `explain`, it reads neighbours only up to the fanouts, and takes a fixed number of steps.
"""

import math
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import torch

from partitioning.formats.graph import Graph
from partitioning.formats.manifest import ModelManifest
from partitioning.formats.time_units import DAY
from partitioning.io import track
from pipeline.encoders.column_encoder import Stage
from pipeline.encoders.columns import Columns
from pipeline.explanations.attribution import STRUCTURE, integrate
from pipeline.inference.local import LocalSource
from pipeline.inference.subgraph import Subgraph
from pipeline.inference.subgraph_trees import seeds_in, tree_loader
from pipeline.nn.footprint import sample_in_pieces
from pipeline.nn.model import Model
from pipeline.runtime.process_group import ALONE
from pipeline.stores import Seeds

_STEPS = 12
_NODES_AT_ONCE = 1024  # whose neighbourhoods are read together

Reasons = list[tuple[str, str | None]]
"""One node's columns, the strongest first, each with the node's own value in it if it has one."""


@torch.no_grad()
def top_reasons(
    model: Model,
    manifest: ModelManifest,
    source: LocalSource,
    graph: Graph,
    nodes: np.ndarray,
    time: float | None,
    top: int,
) -> Iterator[Reasons]:
    """Yields up to `top` reasons for each of some sorted nodes of the model's target type."""
    model.eval()
    starts = range(0, len(nodes), _NODES_AT_ONCE)
    for start in track(starts, "reasons", len(starts)):
        wanted = nodes[start : start + _NODES_AT_ONCE]
        near = source.subgraph(model, {manifest.target_type: wanted}, time)
        loader = tree_loader(near, samples=True)
        seeds = seeds_in(near, manifest.target_type, wanted)
        for sampled in sample_in_pieces(model, loader, seeds, "attribution", source.scratch.memory, ALONE):
            batch = model.with_all_inputs(loader.fetch_features(sampled))
            own, others = integrate(graph, model, batch, manifest.references, _STEPS).by_column()
            own.pop(STRUCTURE, None)
            names = [
                *own,
                *(name if graph.typed or name.startswith("edge") else f"neighbours' {name}" for name in others),
            ]
            contributions = np.nan_to_num(np.column_stack([*own.values(), *others.values()]))
            values = _OwnValues(near, sampled.seeds)
            for row, of_node in enumerate(contributions):
                best = [place for place in np.argsort(-of_node, kind="stable")[:top] if of_node[place] > 0]
                yield [(names[place], values.show(names[place], row) if place < len(own) else None) for place in best]


class _OwnValues:
    """The values of some seeds' own columns and history, as the user's tables have them."""

    def __init__(self, near: Subgraph, seeds: Seeds) -> None:
        encoder = near.model.encoders[seeds.node_type]
        node_set = near.node_sets[seeds.node_type]
        rows = seeds.nodes.numpy()
        self._columns = Columns.of_nodes(node_set, rows)
        self._timeline = near.graph.schema.timeline
        self._numbers: dict[str, np.ndarray] = {}
        self._dates: dict[str, np.ndarray] = {}
        if self._columns.numbers is not None:
            self._numbers |= zip(encoder.schema.numbers, self._columns.numbers.numpy().T, strict=True)
            for name in near.graph.schema.node_types[seeds.node_type].tables.text_columns:
                self._numbers.pop(name, None)  # one value of a text's vector means nothing
        if seeds.history is not None:
            self._numbers |= zip(encoder.names(Stage.HISTORY), seeds.history.numpy().T, strict=True)
        if encoder.schema.ages:
            self._dates |= zip(encoder.schema.ages, node_set.read_timestamps(node_set.shards)[rows].T, strict=True)

    def show(self, name: str, row: int) -> str | None:
        strings = {**self._columns.categories, **self._columns.texts}.get(name.casefold())
        if strings is not None:
            words = strings[row].as_py()
            return ", ".join(words) if pa.types.is_list(strings.type) and words is not None else words
        values = self._dates.get(name, self._numbers.get(name))
        if values is None or math.isnan(values[row]):
            return None
        value = float(values[row])
        if name in self._dates and self._timeline:
            return self._timeline.show(value)
        if name.endswith(("(age of the first)", "(age of the last)")) and self._timeline and self._timeline.unit:
            return f"{value / DAY:.4g} days"
        return f"{value:.6g}"
