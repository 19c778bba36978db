"""Measures tonight's tables against the last night's, or if there is none against the training graph."""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np

from partitioning.formats.findings import ColumnChanges, EdgeFindings, Finding, Measurements, NewRows
from partitioning.formats.graph import EdgeSet, Graph, NodeSet
from partitioning.formats.manifest import ModelManifest
from partitioning.formats.nights import Night
from partitioning.formats.time_units import DAY
from partitioning.formats.times import visible_before
from partitioning.formats.versions import as_of
from partitioning.io import Folder, fingerprint
from pipeline.nights.edges import inspect_edges
from pipeline.nights.feature_shift import edge_feature_shift
from pipeline.nights.limits import days_between
from pipeline.nights.node_columns import NodeRows, NodeSample, column_changes, has_columns, sampled_nodes
from pipeline.nights.node_versions import VersionRows, beyond_earlier_updates
from pipeline.nights.timed_new_rows import Period, check_new_rows, count_before
from pipeline.nights.training_profile import TrainingProfile
from pipeline.nights.untimed_new_rows import KNOWN_ROWS, check_added_edges, check_added_nodes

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

    def with_nodes(self, measured: Measurements, nodes: NodeSet, absent: np.ndarray | None) -> Measurements:
        """Adds what the nodes' own columns show to the measurements of their embeddings."""
        # With times, the nodes of an earlier date are fewer. The count of the edges allows for that.
        if not self.previous and not self.model.has_history:
            measured = replace(measured, trained_nodes=self._training.nodes(nodes.type))
        if not has_columns(nodes):
            return measured
        sample = self._existing(nodes, sampled_nodes(nodes), absent)
        rows = NodeRows.read(as_of(nodes, self.at), sample)
        NodeSample.of(rows).write(self.out, nodes.type)
        known = self._existing(nodes, nodes.sample(KNOWN_ROWS), absent)
        files = [digest for name, digest in self.graph.manifest.contents.items() if name.startswith(f"{nodes.table}/")]
        return replace(
            measured,
            columns=self._column_changes(nodes, sample, rows),
            added_rows=check_added_nodes(as_of(nodes, self.at), known, self.out, self.previous),
            table=fingerprint(files),
        )

    def _existing(self, node_set: NodeSet, nodes: np.ndarray, absent: np.ndarray | None) -> np.ndarray:
        if node_set.version_counts is not None and self.at is not None:
            return nodes[VersionRows.at(node_set, nodes, self.at).exist]
        return nodes if absent is None else np.setdiff1d(nodes, absent)

    def _column_changes(self, nodes: NodeSet, sample: np.ndarray, rows: NodeRows) -> ColumnChanges | None:
        before = NodeSample.read(self.previous, nodes.type) if self.previous else None
        if not self.previous or not before:
            return self._changes_since_training(nodes, sample, rows)
        last = self.previous.manifest
        changes = column_changes(rows, before, self.at, last.at)
        if nodes.version_counts is not None and self.at is not None and last.at is not None:
            now = VersionRows.at(nodes, sample, self.at)
            changes = beyond_earlier_updates(changes, now, VersionRows.at(nodes, sample, last.at))
        return ColumnChanges(last.date, changes)

    def _changes_since_training(self, nodes: NodeSet, sample: np.ndarray, rows: NodeRows) -> ColumnChanges | None:
        trained = self._training.node_sample(nodes.type)
        if not trained:
            return None
        timeline = self.graph.manifest.timeline
        if nodes.version_counts is None or self.at is None or not timeline or not self.model.timeline:
            return ColumnChanges(None, column_changes(rows, trained, self.at, None))
        # Training kept the versions of its end. Tonight's table has those too, unless it ends earlier.
        if timeline.end < self.model.timeline.end:
            return None
        then = VersionRows.at(nodes, sample, self.model.timeline.end)
        changes = column_changes(then.read(), trained, self.at, None)
        if self.at > self.model.timeline.end:
            now = VersionRows.at(nodes, sample, self.at)
            last_update = replace(now, rows=np.maximum(now.rows - 1, then.rows))
            updated = column_changes(rows, NodeSample.of(last_update.read()), None, None)
            for column, change in beyond_earlier_updates(updated, now, last_update).items():
                changes[column] = max(change, changes.get(column, change), key=lambda finding: finding.value)
        return ColumnChanges(None, changes)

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
                goes_on=count < edge_sets[name].num_edges and not self._ends_on_this_day(),
                trained_edges=None if self.previous else self._trained_edges(edge_sets[name]),
                new_rows=None if newest is None else self._new_rows(edge_sets[name], newest, newest_of_all),
                added_rows=self._added_rows(edge_sets[name]),
            )
        return findings

    def _ends_on_this_day(self) -> bool:
        timeline = self.graph.manifest.timeline
        if not timeline or not timeline.unit or self.at is None:
            return False
        return timeline.end <= timeline.shifted(self.at, DAY)

    def _trained_edges(self, edge_set: EdgeSet) -> int | None:
        before = None if self.at is None else visible_before(self.at, edge_set.delay)
        return self._training.edges(edge_set.relation, before)

    def _added_rows(self, edge_set: EdgeSet) -> Finding | None:
        relation = self.graph.manifest.relations[edge_set.relation]
        if edge_set.timed or not relation.has_inputs:
            return None
        return check_added_edges(edge_set, relation, self.out, self.previous)

    def _new_rows(self, edge_set: EdgeSet, newest: float, newest_of_all: float) -> NewRows:
        period = self._period(edge_set, newest)
        if not period:
            return NewRows(newest)
        trained_to = min(self.model.timeline.end if self.model.timeline else math.inf, newest_of_all)
        if replace(period, visible_before=trained_to, dated=False).day_of(newest) > _ENDED_DAYS:
            return NewRows(newest)  # the relation had ended long before the others when the model was trained
        last = self.previous.manifest.edge_findings.get(edge_set.relation) if self.previous else None
        relation = self.graph.manifest.relations[edge_set.relation]
        return check_new_rows(edge_set, relation, period, last.new_rows if last else None)

    def _period(self, edge_set: EdgeSet, newest: float) -> Period | None:
        """Returns the days since the last night, or None if the length of a day is unknown."""
        timeline = self.graph.manifest.timeline
        if not timeline or self.at is None:
            return None
        last = self.previous.manifest if self.previous else None
        days = days_between(last.date, self.date) if last else 0
        day: float = DAY
        if not timeline.unit:
            # A day of plain numbers is as long as the clock has advanced in each since the last night.
            if not last or last.at is None or self.at <= last.at:
                return None
            day = (self.at - last.at) / days
        end = visible_before(self.at, edge_set.delay)
        return Period(timeline, end, newest, edge_set.delay > 0, day, days, self.late_days)
