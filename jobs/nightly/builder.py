"""Makes a night in its staging area, up to the point where it can be checked. Each stage can be resumed."""

import contextlib
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from jobs.cluster.launcher import Launcher
from jobs.commands.embed import write_embeddings
from jobs.nightly.settings import NightlyRequest
from jobs.output.produce import shared_files
from jobs.output.staging import StagingArea
from partitioning.build.partition import build_graph
from partitioning.build.plan import BuildPlan, InputTables
from partitioning.build.profile import log_profile
from partitioning.formats.embeddings import Embeddings, as_rows, part_file, write_part
from partitioning.formats.graph import Graph
from partitioning.formats.inventory import ROTATION
from partitioning.formats.manifest import Alignment, EmbeddingsManifest, ModelManifest, NightManifest
from partitioning.formats.nights import CHANGES, STATE, Night
from partitioning.io import Folder, InputError, PartitionSettings, Stopwatch, TableSettings, fingerprint, for_each, log
from partitioning.io.tasks import StageRunner
from pipeline.analysis.nights.compare import CHANGE_KINDS, Comparison, align, compare
from pipeline.analysis.nights.feature_shift import feature_shift
from pipeline.analysis.projection import PROJECTED_NODES, Projection, project
from pipeline.inference.spec import EmbedSpec, check_fit


@dataclass(frozen=True)
class EarlierNights:
    """The published nights that tonight depends on."""

    previous: Night | None  # the last before it, for the checks
    latest: Night | None  # whose space it is to be in
    same_model: Night | None  # whose rotation is in force
    backfill: bool

    @property
    def follows(self) -> Night | None:
        """The night whose feed tonight's goes on from."""
        return self.latest if self.latest and not self.backfill and not self.latest.manifest.backfill else None


@dataclass(frozen=True)
class NightPlan:
    """All that a night is made from."""

    request: NightlyRequest
    model: ModelManifest
    inputs: InputTables
    past: EarlierNights
    date: str
    made_from: dict[str, Any]

    @property
    def night_id(self) -> str:
        earlier = [night and night.manifest.id for night in (self.past.previous, self.past.latest)]
        return fingerprint([self.date, self.made_from, earlier])


@dataclass(frozen=True)
class NightBuilder(NightPlan):
    """Partitions, embeds, aligns and compares one night."""

    staging: StagingArea
    launcher: Launcher
    clock: Stopwatch = field(default_factory=Stopwatch)

    def build(self) -> tuple[NightManifest, Projection | None]:
        """Stages the night's files. Returns its manifest, as yet unchecked, and a plot unless nothing has changed."""
        last = self.past.follows
        if last and last.manifest.date != self.date and last.manifest.made_from == self.made_from:
            return self._repeat(last), None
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
            "follows": last and last.manifest.date,
            "follows_id": last and last.manifest.id,
        }

    def _repeat(self, last: Night) -> NightManifest:
        """Copies the last night's files, and writes an empty change feed."""
        log.info("The tables and the model are those of %s, whose files are reused.", last.manifest.date)
        names = [folder + name for name in last.manifest.files for folder in ("", f"{STATE}/")]
        names += [ROTATION] * last.manifest.rotated
        for_each(lambda name: last.folder.copy(name, self.staging.staged), names)
        with self.staging.staged.recording() as files:
            write_part(self.staging.staged, feed := f"{CHANGES}/{part_file(0)}", last.read(feed).slice(0, 0))
        files |= {name: last.inventory.digest(name) for name in names}
        no_changes = dict.fromkeys(CHANGE_KINDS, 0)
        measured = replace(last.manifest.measured, drift=0.0, histogram=None, farthest=[], changes=no_changes)
        self.clock.lap("reuse")
        return replace(last.manifest, measured=measured, alignment=None, contents=files, **self._identity())

    def _compute(self) -> tuple[NightManifest, Projection]:
        """Partitions and embeds tonight's tables, compares the result with the last night, and writes the feed."""
        graph = self._partition()
        self.clock.lap("partition")
        embedded, alignment = self._embed(graph)
        self.clock.lap("embed")
        tonight, previous = Embeddings(self.staging.staged, embedded), self.past.previous
        comparable = previous if previous and previous.manifest.space == embedded.space else None
        threshold, stages = None if self.past.backfill else self.request.move_threshold, self._stages()
        measured = compare(Comparison(graph, tonight, comparable, self.past.follows, threshold), stages)
        embedded = replace(embedded, contents=embedded.contents | stages.written)
        night = NightManifest(
            **vars(embedded) | self._identity(),
            shards=len(graph.nodes.shards),
            edges=graph.edges.num_edges,
            rows=graph.manifest.rows,
            alignment=alignment,
            measured=measured,
            feature_shift=feature_shift(graph.nodes, Folder(self.request.model), self.model),
        )
        self.clock.lap("checks and feed")
        nodes = graph.nodes.sample(PROJECTED_NODES)
        parts = [as_rows(tonight.read(part_file(s), ["embedding"])[0])[rows] for s, rows in graph.nodes.by_shard(nodes)]
        return night, project(graph.nodes, nodes, np.concatenate(parts))

    @property
    def _urls(self) -> list[str]:
        return shared_files(self.staging, Folder(self.request.model))

    def _stages(self) -> StageRunner:
        return StageRunner(self.staging.staged, self.launcher.task_runner(self._urls))

    def _partition(self) -> Graph:
        """Reads tonight's tables as the model's were read, but without its split column."""
        out, dangling = self.staging.folder / "graph", self.request.max_dangling
        given: dict[str, Any] = {"split_column": ""} | ({} if dangling is None else {"max_dangling": dangling})
        settings = PartitionSettings(**self.model.tables.values(TableSettings) | given)
        plan = _plan(self.inputs, settings, self.model.column_names)
        plan = replace(plan, node_columns=replace(plan.node_columns, labels_needed=False))
        graph = Graph(out, build_graph(plan, out, self.launcher.task_runner(self._urls)))
        log_profile(graph, for_training=False)
        return graph

    def _embed(self, graph: Graph) -> tuple[EmbeddingsManifest, Alignment | None]:
        """Embeds the graph in the root's space.

        A model that is new to the root is first aligned with the last night.
        """
        model_folder, known, latest = Folder(self.request.model), self.past.same_model, self.past.latest
        check_fit(graph, model_folder, self.model)
        staged = self.staging.staged
        spec = EmbedSpec(
            graph,
            model_folder,
            self.model,
            staged,
            self.request.predictions,
            self.request.precision_for(self.model),
            finite_only=False,
        )
        if known:
            spec = replace(spec, rotation=known.rotation(), space=known.manifest.space)
        if known or not latest or latest.manifest.dim != self.model.settings["dim"]:
            return write_embeddings(spec, self.request, self.launcher, self._urls), None
        spec = replace(spec, out=self.staging.folder / "unrotated")
        unrotated, stages = write_embeddings(spec, self.request, self.launcher, self._urls), self._stages()
        with staged.recording() as files:
            alignment = align(Embeddings(spec.out, unrotated), len(graph.nodes.shards), latest, staged, stages)
        log.info(
            f"The model is new. Its rotation raises the mean cosine with {latest.manifest.date}'s vectors from "
            f"{alignment.cosine_before:.3f} to {alignment.cosine_after:.3f}, over {alignment.common_nodes:,} nodes."
        )
        return replace(unrotated, rotated=True, space=latest.manifest.space, contents=files | stages.written), alignment


def _plan(inputs: InputTables, settings: PartitionSettings, names: dict[str, Any] | None) -> BuildPlan:
    """Opens tonight's tables with the model's settings, and without the label column if that is what fails."""
    with contextlib.suppress(InputError):  # labels only colour the report's map, and tonight's tables may have none
        return BuildPlan.of(inputs, settings, names)
    try:
        return BuildPlan.of(inputs, replace(settings, label_column=""), names)
    except InputError as error:
        raise InputError(
            f"{error} (`nightly` takes those flags from the model: mend the table, or train again.)"
        ) from None
