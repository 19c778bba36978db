"""Makes a night in its work folder, up to the point where it can be checked. Each step keeps what it has finished."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import safetensors.numpy

from jobs.cluster.launcher import Launcher
from jobs.commands.embed import fill
from jobs.nightly.settings import NightlyRequest
from jobs.output import CLAIM
from partitioning.build.partition import build_graph
from partitioning.build.plan import Inputs, Plan
from partitioning.build.tasks import Stages
from partitioning.embeddings import ROTATION, Embeddings, as_rows, part_file, read_part, write_part
from partitioning.errors import InputError
from partitioning.graph import Graph
from partitioning.manifest import MANIFEST, write_manifest
from partitioning.profile import log_profile
from partitioning.progress import Stopwatch, log
from partitioning.settings import PartitionSettings
from partitioning.storage import Folder
from pipeline.evaluation.layout import MAP_NODES, Map, map_of
from pipeline.inference.order import Order
from pipeline.model.fit import check_fit
from pipeline.model.profile import largest_shift, profile_of
from pipeline.model.weights import PROFILE, read_weights
from pipeline.nights.align import align
from pipeline.nights.compare import CHANGES, KINDS, Comparison, compare
from pipeline.nights.keyed import STATE


@dataclass(frozen=True)
class Past:
    """The published nights that tonight depends on."""

    baseline: Embeddings | None  # the last before it, for the checks
    latest: Embeddings | None  # whose space it is to be in
    same_model: Embeddings | None  # whose rotation is in force
    backfill: bool

    @property
    def follows(self) -> Embeddings | None:
        """The night whose feed tonight's goes on from."""
        return self.latest if self.latest and not self.backfill and not self.latest.manifest["backfill"] else None


@dataclass(frozen=True)
class Making:
    request: NightlyRequest
    model: dict[str, Any]
    past: Past
    work: Folder
    launcher: Launcher
    clock: Stopwatch = field(default_factory=Stopwatch)

    @property
    def staged(self) -> Folder:
        return self.work / "night"

    def repeat(self, last: Embeddings) -> dict[str, Any]:
        """Nothing has changed, so the files are the last night's, and the feed is empty."""
        log.info("The tables and the model are those of %s, whose files are reused.", last.manifest["date"])
        names = [folder + name for name in last.manifest["files"] for folder in ("", f"{STATE}/")]
        for name in names + [ROTATION] * last.manifest["rotated"]:
            last.folder.copy(name, self.staged)
        write_part(self.staged / CHANGES, part_file(0), read_part(last.folder / CHANGES, part_file(0)).slice(0, 0))
        still: dict[str, Any] = {"drift": 0.0, "histogram": None, "farthest": [], "changes": dict.fromkeys(KINDS, 0)}
        self.clock.lap("reuse")
        content = {key: value for key, value in last.manifest.items() if key not in ("kind", "format_version")}
        return content | {"measured": last.manifest["measured"] | still, "alignment": None}

    def compute(self, inputs: Inputs) -> tuple[dict[str, Any], Map]:
        graph = self._partition(inputs)
        self.clock.lap("partition")
        content = self._embed(graph)
        self.clock.lap("embed")
        tonight, baseline = Embeddings(self.staged, content), self.past.baseline
        comparable = baseline if baseline and baseline.manifest["space"] == content["space"] else None
        threshold = None if self.past.backfill else self.request.move_threshold
        measured = compare(Comparison(graph, tonight, comparable, self.past.follows, threshold), self._stages())
        content |= {"edges": graph.edges, "measured": measured, "feature_shift": self._feature_shift(graph)}
        self.clock.lap("checks and feed")
        nodes = graph.sample(MAP_NODES)
        parts = [
            as_rows(read_part(self.staged, part_file(s), ["embedding"])[0])[rows] for s, rows in graph.by_shard(nodes)
        ]
        return content, map_of(graph, nodes, np.concatenate(parts))

    @property
    def _urls(self) -> list[str]:
        return [f"{self.work}/{CLAIM}", f"{Folder(self.request.model)}/{MANIFEST}"]

    def _stages(self) -> Stages:
        return Stages(self.work / "scratch", self.launcher.tasks(self._urls))

    def _partition(self, inputs: Inputs) -> Graph:
        out, dangling = self.work / "graph", self.request.max_dangling
        if not out.exists(MANIFEST):
            given = {"split_column": ""} | ({} if dangling is None else {"max_dangling": dangling})
            settings = PartitionSettings(**self.model["tables"] | given)
            try:
                plan = Plan.of(inputs, settings)
            except InputError:  # labels only colour the report's map, and tonight's tables may have none
                plan = _plan_unlabelled(inputs, settings)
            log_profile(
                Graph(out, write_manifest(out, "graph", build_graph(plan, out, self.launcher.tasks(self._urls))))
            )
        return Graph.open(out.url)

    def _embed(self, graph: Graph) -> dict[str, Any]:
        model_folder, known, latest = Folder(self.request.model), self.past.same_model, self.past.latest
        check_fit(graph, model_folder, self.model)
        order = Order(graph, model_folder, self.model, self.staged, self.request.predictions, finite_only=False)
        if known:
            order = dataclasses.replace(order, rotation=known.rotation(), space=known.manifest["space"])
        content = order.describe() | {"shards": len(graph.shards), "alignment": None}
        if known or not latest or latest.manifest["dim"] != content["dim"]:
            fill(order, self.request, self.launcher, self._urls)
            return content
        fill(dataclasses.replace(order, out=self.work / "unrotated"), self.request, self.launcher, self._urls)
        alignment = align(Embeddings(self.work / "unrotated", content), latest, self.staged, self._stages())
        log.info(
            "The model is new. Its rotation raises the mean cosine with {date}'s vectors from {cosine_before:.3f} "
            "to {cosine_after:.3f}, over {common_nodes:,} nodes.".format(date=latest.manifest["date"], **alignment)
        )
        return content | {"alignment": alignment, "rotated": True, "space": latest.manifest["space"]}

    def _feature_shift(self, graph: Graph) -> dict[str, Any]:
        vocabularies = self.model["encoding"]["vocabularies"]
        if not graph.features and not vocabularies:
            return {"value": 0.0, "column": None, "aspect": None}
        training = safetensors.numpy.load(read_weights(Folder(self.request.model), self.model))[PROFILE]
        value, column, aspect = largest_shift(training, profile_of(graph, vocabularies))
        name = graph.feature_name(column) if column < graph.features else list(vocabularies)[column - graph.features]
        return {"value": value, "column": name, "aspect": aspect}


def _plan_unlabelled(inputs: Inputs, settings: PartitionSettings) -> Plan:
    try:
        return Plan.of(inputs, dataclasses.replace(settings, label_column=""))
    except InputError as error:
        raise InputError(
            f"{error} (`nightly` takes those flags from the model: mend the table, or train again.)"
        ) from None
