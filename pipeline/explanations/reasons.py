"""The few columns that raise each of many nodes' predictions most, by integrated gradients in batches.

Unlike `explain`, it reads neighbours only up to the fanouts, and takes a fixed number of steps.
"""

import math
import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import torch

from partitioning.formats.graph import TIMESTAMPS, Graph, NodeSet, unpack_rows
from partitioning.formats.manifest import ModelManifest, TableSchema
from partitioning.formats.time_units import DAY
from partitioning.io import track
from pipeline.encoders.column_encoder import Stage
from pipeline.encoders.columns import Columns
from pipeline.encoders.node_encoder import NodeEncoder
from pipeline.explanations.attribution import STRUCTURE, integrate
from pipeline.explanations.references import References
from pipeline.inference.local import LocalSource
from pipeline.inference.subgraph_trees import seeds_in, tree_loader
from pipeline.nn.footprint import sample_in_pieces
from pipeline.nn.model import Model
from pipeline.runtime.process_group import ALONE
from pipeline.sampling.minibatch import MiniBatch
from pipeline.stores import Seeds

_STEPS = 12
_SPAN = re.compile(r", (last [^,()]+|all time)\)$")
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
            encoder = model.encoders[manifest.target_type]
            values = OwnValues(encoder, near.graph.schema, near.node_sets[manifest.target_type], sampled.seeds)
            for row, columns in enumerate(strongest_columns(graph, model, batch, manifest.references, top)):
                yield [(name, values.show(name, row) if is_own else None) for name, is_own in columns]


def strongest_columns(
    graph: Graph, model: Model, batch: MiniBatch, references: References, top: int
) -> list[list[tuple[str, bool]]]:
    """Returns for each seed the columns that raise its prediction most, each with whether it is the seed's own."""
    own, others = integrate(graph, model, batch, references, _STEPS).by_column()
    own.pop(STRUCTURE, None)
    names = [*own, *(name if graph.typed or name.startswith("edge") else f"neighbours' {name}" for name in others)]
    if not names:
        return [[] for _ in range(len(batch.seeds))]
    columns = []
    for of_seed in np.nan_to_num(np.column_stack([*own.values(), *others.values()])):
        best: dict[str, tuple[str, bool]] = {}
        for place in np.argsort(-of_seed, kind="stable"):
            if of_seed[place] <= 0 or len(best) == top:
                break
            # The same summary over another span of time says little that is new.
            best.setdefault(_SPAN.sub("", names[place]), (names[place], bool(place < len(own))))
        columns.append(list(best.values()))
    return columns


class OwnValues:
    """The values of some sorted seeds' own columns and history, as the user's tables have them."""

    def __init__(self, encoder: NodeEncoder, schema: TableSchema, node_set: NodeSet, seeds: Seeds) -> None:
        rows = seeds.nodes.numpy()
        self._columns = Columns.of_nodes(node_set, rows)
        self._timeline = schema.timeline
        self._numbers: dict[str, np.ndarray] = {}
        self._dates: dict[str, np.ndarray] = {}
        if self._columns.numbers is not None:
            self._numbers |= zip(encoder.schema.numbers, self._columns.numbers.numpy().T, strict=True)
            for name in schema.node_types[seeds.node_type].tables.text_columns:
                self._numbers.pop(name, None)  # one value of a text's vector means nothing
        if seeds.history is not None:
            names = encoder.names(Stage.HISTORY)
            columns = zip(names, seeds.history.numpy().T, strict=True)
            # The shares of a column's categories go by one name, and have no one value.
            self._numbers |= {name: values for name, values in columns if names.count(name) == 1}
        if encoder.schema.ages:
            dates = unpack_rows(node_set.take(rows, TIMESTAMPS), "<f8")
            self._dates |= zip(encoder.schema.ages, dates.T, strict=True)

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
