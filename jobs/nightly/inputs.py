"""Measures tonight's tables against the last night's, or if there is none against the training graph."""

import functools
import math
from dataclasses import dataclass, replace

from partitioning.formats.findings import ColumnChanges, EdgeFindings, Finding, Measurements, NewRows
from partitioning.formats.graph import EdgeSet, Graph, NodeSet
from partitioning.formats.manifest import ModelManifest
from partitioning.formats.nights import Night
from partitioning.io import Folder
from pipeline.analysis.nights.added_rows import check_added_edges, check_added_nodes
from pipeline.analysis.nights.edges import inspect_edges
from pipeline.analysis.nights.feature_shift import edge_feature_shift
from pipeline.analysis.nights.limits import days_between
from pipeline.analysis.nights.new_rows import Period, check_new_rows, count_before
from pipeline.analysis.nights.node_columns import NodeRows, NodeSample, column_changes
from pipeline.analysis.nights.training_profile import TrainingProfile

DAY = 86_400
_ENDED_DAYS = 90


@dataclass(frozen=True)
class InputInspector:
    """Besides measuring, it writes to `out` the samples that the next night is compared with."""

    graph: Graph
    at: float | None
    date: str
    previous: Night | None
    model_folder: Folder
    model: ModelManifest
    late_days: int
    out: Folder

    @functools.cached_property
    def _training(self) -> TrainingProfile:
        return TrainingProfile.read(self.model_folder, self.model)

    def with_nodes(self, measured: Measurements, nodes: NodeSet) -> Measurements:
        """Adds what the nodes' own columns show to the measurements of their embeddings."""
        # With times, the nodes of an earlier date are fewer, and the count of the edges allows for that.
        if not self.previous and not self.model.timed:
            measured = replace(measured, trained_nodes=self._training.nodes(nodes.type))
        rows = NodeRows.read(nodes)
        if not rows.columns:
            return measured
        NodeSample.of(rows).write(self.out, nodes.type)
        measured = replace(measured, added_rows=check_added_nodes(nodes, self.out, self.previous))
        before = self.previous and NodeSample.read(self.previous, nodes.type)
        if self.previous and before:
            last = self.previous.manifest
            return replace(measured, columns=ColumnChanges(last.date, column_changes(rows, before, self.at, last.at)))
        trained = self._training.node_sample(nodes.type)
        if not trained:
            return measured
        return replace(measured, columns=ColumnChanges(None, column_changes(rows, trained, self.at, None)))

    def edges(self) -> dict[str, EdgeFindings]:
        """Returns what was found in each relation."""
        edge_sets = {name: self.graph.predicted(name) for name in self.graph.manifest.relations}
        counts = {name: count_before(edge_set, self.at) for name, edge_set in edge_sets.items()}
        newest_of_all = max((newest for _, newest in counts.values() if newest is not None), default=math.inf)
        findings = {}
        for name, (count, newest) in counts.items():
            findings[name] = replace(
                inspect_edges(edge_sets[name], self.at, self.out, self.previous),
                feature_shift=edge_feature_shift(edge_sets[name], self.at, self.model_folder, self.model),
                edges=count,
                trained_edges=None if self.previous else self._training.edges(name, self.at),
                new_rows=None if newest is None else self._new_rows(edge_sets[name], newest, newest_of_all),
                added_rows=self._added_rows(edge_sets[name]),
            )
        return findings

    def _added_rows(self, edge_set: EdgeSet) -> Finding | None:
        relation = self.graph.manifest.relations[edge_set.relation]
        if edge_set.timed or not relation.has_inputs:
            return None
        return check_added_edges(edge_set, relation, self.out, self.previous)

    def _new_rows(self, edge_set: EdgeSet, newest: float, newest_of_all: float) -> NewRows:
        period = self._period()
        if not period:
            return NewRows(newest)
        trained_to = self.model.timeline.latest if self.model.timeline else math.inf
        if newest < min(trained_to, newest_of_all) - _ENDED_DAYS * period.day:
            return NewRows(newest)  # the relation had ended long before the others when the model was trained
        last = self.previous and self.previous.manifest.edge_findings.get(edge_set.relation)
        newest_before = last.new_rows.newest if last and last.new_rows else None
        return check_new_rows(edge_set, self.graph.manifest.relations[edge_set.relation], period, newest, newest_before)

    def _period(self) -> Period | None:
        """Returns the days since the last night, or None if the length of a day is unknown."""
        timeline = self.graph.manifest.timeline
        if not timeline or self.at is None:
            return None
        last = self.previous.manifest if self.previous else None
        elapsed = self.at - last.at if last and last.at is not None else 0
        if timeline.kind != "number":
            return Period(timeline, self.at, DAY, max(round(elapsed / DAY), 1) if last else 0, self.late_days)
        if not last or elapsed <= 0:
            return None
        # Of other numbers, a day is as long as the clock has advanced for each since the last night.
        days = days_between(last.date, self.date)
        return Period(timeline, self.at, elapsed / days, days, self.late_days)
