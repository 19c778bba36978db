"""Makes a night in its staging area, up to the point where it can be checked. Each stage can be resumed."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from jobs.cluster.launcher import Launcher
from jobs.commands.active import with_inactive
from jobs.commands.embed import write_embeddings
from jobs.commands.encode_texts import with_encoded_texts
from jobs.commands.recommend import plan_search, with_stock, write_recommendations
from jobs.nightly.grading import Grader
from jobs.nightly.inputs import InputInspector
from jobs.nightly.kept_inputs import stage_copy, staged_input
from jobs.nightly.plan import NightPlan
from jobs.nightly.reasons import find_reasons
from jobs.nightly.tables import open_tables
from jobs.output.produce import shared_files
from jobs.output.staging import StagingArea
from partitioning.construct.partition import build_graph
from partitioning.construct.plan import BuildPlan
from partitioning.construct.profile import log_profile
from partitioning.formats.embeddings import Embeddings, as_rows, part_file, write_part
from partitioning.formats.findings import Alignment, ColumnChanges, NewRows, TypeFindings
from partitioning.formats.graph import Graph, NodeSet
from partitioning.formats.layout import CANDIDATES, CHANGES, PREDICTIONS, RECOMMENDATIONS, SCORES
from partitioning.formats.manifest import EmbeddingsManifest, NightManifest
from partitioning.formats.nights import Night, Root
from partitioning.formats.types import NodeType
from partitioning.formats.versions import as_of
from partitioning.io import Digest, Folder, InputError, Stopwatch, for_each, handover, log
from partitioning.io.storage import SCRATCH
from partitioning.io.tasks import StageRunner
from pipeline.config.clock import absent_on_a_night, embedding_time, log_absent
from pipeline.config.embed_plan import precision_for
from pipeline.config.embed_spec import EmbedSpec
from pipeline.config.model_fit import check_fit
from pipeline.config.pair_plan import pairs_of_a_night
from pipeline.nights.alignment import align, mean_alignment
from pipeline.nights.compare import CHANGE_KINDS, Comparison, compare, merged, with_pair_predictions
from pipeline.nights.feature_shift import feature_shift
from pipeline.nights.score_table import read_reasons, write_score_table
from pipeline.reports.projection import PROJECTED_NODES, Projection, label_column, project


@dataclass(frozen=True)
class NightBuilder(NightPlan):
    """Partitions, embeds, aligns and compares one night, and makes any recommendations."""

    staging: StagingArea
    launcher: Launcher
    clock: Stopwatch = field(default_factory=Stopwatch)

    def build(self) -> tuple[NightManifest, Projection | None]:
        """Stages the night's files. Returns its manifest, as yet unchecked, and any map for its report."""
        if self.repeats:
            return self._repeat(self.repeats), None
        return self._compute()

    def _identity(self) -> dict[str, Any]:
        """Returns the manifest's fields that say which night this is, whatever its files are."""
        last = self.past.follows
        return {
            "date": self.date,
            "id": self.night_id,
            "made_from": self.made_from,
            "backfill": self.past.backfill,
            "snapshots": self.inputs.snapshots(),
            "follows": last.manifest.date if last else None,
            "follows_id": last.manifest.id if last else None,
        }

    def _repeat(self, last: Night) -> NightManifest:
        """Copies the last night's files, and writes an empty change feed."""
        log.info("The tables and the model are those of %s, whose files are reused.", last.manifest.date)
        names = [
            name for name in last.manifest.contents if not name.startswith((f"{CHANGES}/", f"{SCORES}/", "_report/"))
        ]
        for_each(lambda name: last.folder.copy(name, self.staging.staged), names)
        graph_folder, _ = Root(Folder(self.request.root)).inputs_of(last)
        stage_copy(graph_folder, self.staging, "graph")
        with self.staging.staged.recording() as files:
            for feed in (f"{CHANGES}/{part_file(0, last.of_type(name).node_type)}" for name in last.types):
                write_part(self.staging.staged, feed, last.read(feed).slice(0, 0))
            if self._scores_nodes:
                scored = last.of_type(self.model.target_type)
                copied = Embeddings(self.staging.staged, last.manifest, scored.node_type)
                write_score_table(copied, scored.shards, scored, read_reasons(last))
        files |= {name: last.inventory.digest(name) for name in names}
        unmoved: dict[str, Any] = {
            "drift": 0.0,
            "histogram": None,
            "farthest": [],
            "changes": dict.fromkeys(CHANGE_KINDS, 0),
            "columns": ColumnChanges(last.manifest.date),
            "added_rows": None,
            "trained_nodes": None,
        }
        findings = {
            name: replace(found, measured=replace(found.measured, **unmoved), alignment=None)
            for name, found in last.manifest.findings.items()
        }
        self.clock.lap("reuse")
        edges = {}
        for name, found in last.manifest.edge_findings.items():
            no_rows = NewRows(found.new_rows.newest) if found.new_rows else None
            edges[name] = replace(
                found, turnover=0.0, degree_change=0.0, trained_edges=None, new_rows=no_rows, added_rows=None
            )
        return replace(
            last.manifest, contents=files, edge_findings=edges, **self._identity() | self._summed_up(findings)
        )

    def _summed_up(self, findings: dict[NodeType, TypeFindings]) -> dict[str, Any]:
        """Returns the manifest's fields for what was found of the node types."""
        measured = [found.measured for found in findings.values()]
        return {
            "by_type": findings if self.model.typed else {},
            "shards": sum(found.shards for found in findings.values()),
            "alignment": mean_alignment([found.alignment for found in findings.values() if found.alignment]),
            "measured": merged(measured) if self.model.typed else measured[0],
            "feature_shift": max((found.feature_shift for found in findings.values()), key=lambda shift: shift.value),
        }

    def _compute(self) -> tuple[NightManifest, Projection | None]:
        """Partitions and embeds tonight's tables, compares the result with the last night, and writes the feed."""
        with handover.keeping(self.request.memory_gb):
            self.launcher.import_ahead("pipeline.inference.embed", "pipeline.kernels.cpu")
            graph, text_files = self._partition()
            self.clock.lap("partition")
            at = embedding_time(self.made_from.get("--at"), graph, self.model)
            absent = absent_on_a_night(graph, at)
            log_absent(graph, at, absent)
            if self.request.predictions:
                absent = with_inactive(absent, self.model, graph, at, self.inputs)
            embedded, alignments = self._embed(graph, at, absent)
        self.clock.lap("embed")
        tonight = Embeddings(self.staging.staged, embedded)
        stages = self._stages()
        findings = {
            name: TypeFindings(
                shards=len(nodes.shards),
                alignment=alignments.get(name),
                measured=compare(self._comparison(nodes, tonight, absent.get(name)), stages),
                feature_shift=feature_shift(as_of(nodes, at), absent.get(name), Folder(self.request.model), self.model),
            )
            for name, nodes in graph.node_sets.items()
        }
        pair_files: dict[str, Digest] = {}
        if self.request.predictions and self.model.labelled_relation:
            predicted = self._predict_pairs(graph, at)
            pair_files = {f"{PREDICTIONS}/{name}": digest for name, digest in predicted.manifest.contents.items()}
            of_sources = findings[self.model.target_type]
            measured = with_pair_predictions(of_sources.measured, predicted, self.model)
            findings[self.model.target_type] = replace(of_sources, measured=measured)
        gone = set(self.past.follows.types) - findings.keys() if self.past.follows else set()
        if gone:
            log.warning("The model has no type %s, whose feed therefore ends.", " and ".join(sorted(gone)))
        inspector = InputInspector(
            graph,
            embedded.at,
            self.date,
            self.past.previous,
            Folder(self.request.model),
            self.model,
            self.request.max_missing_days,
            self.staging.staged,
        )
        with self.staging.staged.recording() as samples:
            edges = inspector.edges()
            for name, found in findings.items():
                measured = inspector.with_nodes(found.measured, graph.node_sets[name], absent.get(name))
                findings[name] = replace(found, measured=measured)
        night = NightManifest(
            **vars(replace(embedded, contents=embedded.contents | stages.written | samples | text_files | pair_files))
            | self._identity()
            | self._summed_up(findings),
            edges=graph.manifest.edges,
            edges_by_relation={
                name: relation.edges for name, relation in graph.manifest.relations.items() if graph.typed
            },
            edge_findings=edges,
            rows=graph.manifest.rows,
        )
        self.clock.lap("checks and feed")
        plotted = graph.node_sets[self.model.target_type]
        projection = _projection(plotted, tonight.of_type(plotted.type), absent.get(plotted.type))
        night = self._with_score_table(graph, tonight, night)
        night = self._recommend(graph, tonight, night)
        return Grader(self, graph, self.staging.staged).graded(night), projection

    @property
    def _scores_nodes(self) -> bool:
        return self.request.predictions and not self.model.labelled_relation

    def _with_score_table(self, graph: Graph, tonight: Embeddings, night: NightManifest) -> NightManifest:
        if not self._scores_nodes:
            return night
        node_type = self.model.target_type
        scored = tonight.of_type(node_type)
        last = self.past.previous.if_it_has(node_type) if self.past.previous else None
        self.launcher.wait_for_imports()
        reasons = find_reasons(self, graph, scored)
        with self.staging.staged.recording() as files:
            write_score_table(scored, len(graph.node_sets[node_type].shards), last, reasons)
        self.clock.lap("scores and reasons")
        return replace(night, contents=night.contents | files)

    def _comparison(self, nodes: NodeSet, tonight: Embeddings, absent: np.ndarray | None) -> Comparison:
        previous = self.past.previous.if_it_has(nodes.type) if self.past.previous else None
        follows = self.past.follows.if_it_has(nodes.type) if self.past.follows else None
        comparable = previous if previous and previous.manifest.space == tonight.manifest.space else None
        threshold = None if self.past.backfill else self.request.move_threshold
        predicting = self.model if self._scores_nodes and nodes.type == self.model.target_type else None
        return Comparison(nodes, tonight.of_type(nodes.type), comparable, follows, threshold, predicting, absent)

    def _predict_pairs(self, graph: Graph, at: float | None) -> Embeddings:
        """Stages the predictions for tonight's edge rows."""
        last_at = self.past.previous.manifest.at if self.past.previous else None
        pairs = pairs_of_a_night(graph, self.model, at, last_at)
        spec = EmbedSpec(
            graph,
            Folder(self.request.model),
            self.model,
            self.staging.staged / PREDICTIONS,
            types=[pairs.node_type],
            predictions=True,
            precision=precision_for(self.request, self.model),
            splits=False,
            finite_only=False,
            at=at,
            targets=pairs,
        )
        return Embeddings(spec.out, write_embeddings(spec, self.request, self.launcher, self._urls))

    def _recommend(self, graph: Graph, tonight: Embeddings, night: NightManifest) -> NightManifest:
        """Stages what --recommend asks for, and returns the manifest with that."""
        request = self.request
        if not request.recommend:
            return night
        out = self.staging.staged / RECOMMENDATIONS
        model = (Folder(request.model), self.model)
        spec = plan_search(request, graph, tonight, model, request.relation, request.recommend, out)
        spec = with_stock(spec, self.stock)
        found = write_recommendations(spec, request, self.launcher, self._urls)
        self.clock.lap("recommend")
        files = {f"{RECOMMENDATIONS}/{name}": digest for name, digest in found.contents.items()}
        if self.stock is not None:  # a server recommends among the same
            with self.staging.staged.recording() as candidates:
                self.staging.staged.write_json(CANDIDATES, self.stock)
            files |= candidates
        return replace(night, contents=night.contents | files, recommendations=found.summary())

    @property
    def _urls(self) -> list[str]:
        return shared_files(self.staging, Folder(self.request.model))

    def _stages(self) -> StageRunner:
        return StageRunner(self.staging.staged, self.launcher.task_runner(self._urls))

    def _partition(self) -> tuple[Graph, dict[str, Digest]]:
        """Builds tonight's graph, unless an earlier try left it whole. Its large working files go at once.

        It also returns the files of any text model's vectors, which the night keeps for the next.
        """
        out = staged_input(self.staging, "graph").staged
        tables = None
        text_files: dict[str, Digest] = {}
        if self.model.text_model:
            last = self.past.previous or self.past.latest
            tables, text_files = with_encoded_texts(
                self._open_tables(), self.staging.staged, last.inventory if last else None, self.launcher, self._urls
            )
        try:
            graph = Graph.open(out)
            graph.manifest.inventory(out).check(digests=True)
        except InputError:
            manifest = build_graph(tables or self._open_tables(), out, self.launcher.task_runner(self._urls))
            manifest.write(out)
            out.remove(SCRATCH)
            graph = Graph(out, manifest)
        log_profile(graph, for_training=False)
        return graph, text_files

    def _open_tables(self) -> BuildPlan:
        return open_tables(self.inputs, Folder(self.request.model), self.model)

    def _embed(
        self, graph: Graph, at: float | None, absent: dict[NodeType, np.ndarray]
    ) -> tuple[EmbeddingsManifest, dict[NodeType, Alignment]]:
        """Embeds the graph in the root's space.

        A model that is new to the root is first aligned with the last night.
        """
        model_folder = Folder(self.request.model)
        known = self.past.same_model
        latest = self.past.latest
        check_fit(graph, model_folder, self.model)  # only now are the units of its times known
        staged = self.staging.staged
        spec = EmbedSpec(
            graph,
            model_folder,
            self.model,
            staged,
            list(graph.node_sets),
            self.request.predictions,
            precision_for(self.request, self.model),
            splits=False,
            finite_only=False,
            at=at,
            absent=absent,
        )
        if known:
            spec = replace(spec, rotations=known.rotations(), space=known.manifest.space)
        if known or not latest or latest.manifest.dim != self.model.settings["dim"]:
            return write_embeddings(spec, self.request, self.launcher, self._urls), {}
        spec = replace(spec, out=self.staging.folder / "unrotated")
        unrotated = write_embeddings(spec, self.request, self.launcher, self._urls)
        stages = self._stages()
        shared = sorted(set(self.model.shared_space))  # these types are rotated together
        alignments: dict[NodeType, Alignment] = {}
        with staged.recording() as files:
            for types in [shared, *([name] for name in graph.node_sets if name not in shared)]:
                alignments |= align(
                    Embeddings(spec.out, unrotated), [graph.node_sets[name] for name in types], latest, staged, stages
                )
        for name, alignment in alignments.items():
            nodes = f"nodes of {name}" if graph.typed else "nodes"
            log.info(
                f"The model is new. Its rotation raises the mean cosine with {latest.manifest.date}'s vectors from "
                f"{alignment.cosine_before:.3f} to {alignment.cosine_after:.3f}, over {alignment.common_nodes:,} "
                f"{nodes}."
            )
        rotated = replace(unrotated, rotated=True, space=latest.manifest.space, contents=files | stages.written)
        return rotated, alignments


def _projection(node_set: NodeSet, embeddings: Embeddings, absent: np.ndarray | None) -> Projection | None:
    absent = np.empty(0, np.int64) if absent is None else absent
    nodes = np.setdiff1d(node_set.sample(PROJECTED_NODES), absent)
    parts = []
    for shard, rows in node_set.by_shard(nodes):
        written = np.setdiff1d(node_set.span(shard), absent) - node_set.span(shard).start
        parts.append(embeddings.read(part_file(shard, embeddings.node_type)).take(np.searchsorted(written, rows)))
    if not parts:
        return None
    table = pa.concat_tables(parts)
    columns = {name: table[name].combine_chunks() for name in ("score", "prediction") if name in table.column_names}
    return project(as_rows(table["embedding"]), columns or label_column(node_set, nodes))
