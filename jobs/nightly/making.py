"""Makes a night in its work folder, up to the point where it can be checked. Each step keeps what it has finished."""

import contextlib
import dataclasses
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import safetensors.numpy

from jobs.cluster.launcher import Launcher
from jobs.commands.embed import fill
from jobs.nightly.settings import NightlyRequest
from jobs.output import shared
from jobs.work import Work
from partitioning.build.partition import build_graph
from partitioning.build.plan import Inputs, Plan
from partitioning.build.tasks import Stages
from partitioning.embeddings import Embeddings, as_rows, part_file, write_part
from partitioning.errors import InputError
from partitioning.graph import Graph
from partitioning.inventory import ROTATION, WEIGHTS, Inventory
from partitioning.profile import log_profile
from partitioning.progress import Stopwatch, log
from partitioning.settings import PartitionSettings
from partitioning.storage import Folder, for_each
from pipeline.evaluation.layout import MAP_NODES, Map, map_of
from pipeline.inference.order import Order
from pipeline.model.fit import check_fit
from pipeline.model.profile import PROFILE, largest_shift, profile_of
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
    work: Work
    launcher: Launcher
    clock: Stopwatch = field(default_factory=Stopwatch)

    def repeat(self, last: Embeddings) -> dict[str, Any]:
        """Nothing has changed, so the files are the last night's, and the feed is empty."""
        log.info("The tables and the model are those of %s, whose files are reused.", last.manifest["date"])
        names = [folder + name for name in last.manifest["files"] for folder in ("", f"{STATE}/")]
        names += [ROTATION] * last.manifest["rotated"]
        for_each(lambda name: last.folder.copy(name, self.work.staged), names)
        with self.work.staged.recording() as files:
            write_part(self.work.staged, feed := f"{CHANGES}/{part_file(0)}", last.read(feed).slice(0, 0))
        files |= {name: last.inventory.digest(name) for name in names}
        still: dict[str, Any] = {"drift": 0.0, "histogram": None, "farthest": [], "changes": dict.fromkeys(KINDS, 0)}
        self.clock.lap("reuse")
        content = {key: value for key, value in last.manifest.items() if key not in ("kind", "format_version")}
        return content | {"measured": last.manifest["measured"] | still, "alignment": None, "contents": files}

    def compute(self, inputs: Inputs) -> tuple[dict[str, Any], Map]:
        graph = self._partition(inputs)
        self.clock.lap("partition")
        content = self._embed(graph)
        self.clock.lap("embed")
        tonight, baseline = Embeddings(self.work.staged, content), self.past.baseline
        comparable = baseline if baseline and baseline.manifest["space"] == content["space"] else None
        threshold, stages = None if self.past.backfill else self.request.move_threshold, self._stages()
        measured = compare(Comparison(graph, tonight, comparable, self.past.follows, threshold), stages)
        found = {"edges": graph.edges, "measured": measured, "feature_shift": self._feature_shift(graph)}
        found |= {"rows": graph.manifest["rows"]}
        self.clock.lap("checks and feed")
        nodes = graph.sample(MAP_NODES)
        parts = [as_rows(tonight.read(part_file(s), ["embedding"])[0])[rows] for s, rows in graph.by_shard(nodes)]
        content |= found | {"contents": content["contents"] | stages.written}
        return content, map_of(graph, nodes, np.concatenate(parts))

    @property
    def _urls(self) -> list[str]:
        return shared(self.work, Folder(self.request.model))

    def _stages(self) -> Stages:
        return Stages(self.work.staged, self.launcher.tasks(self._urls))

    def _partition(self, inputs: Inputs) -> Graph:
        out, dangling = self.work.folder / "graph", self.request.max_dangling
        given = {"split_column": ""} | ({} if dangling is None else {"max_dangling": dangling})
        plan = _plan(inputs, PartitionSettings(**self.model["tables"] | given), self.model.get("column_names"))
        plan = dataclasses.replace(plan, node_columns=dataclasses.replace(plan.node_columns, labels_needed=False))
        log_profile(graph := Graph(out, build_graph(plan, out, self.launcher.tasks(self._urls))))
        return graph

    def _embed(self, graph: Graph) -> dict[str, Any]:
        model_folder, known, latest = Folder(self.request.model), self.past.same_model, self.past.latest
        check_fit(graph, model_folder, self.model)
        order = Order(graph, model_folder, self.model, self.work.staged, self.request.predictions, finite_only=False)
        if known:
            order = dataclasses.replace(order, rotation=known.rotation(), space=known.manifest["space"])
        night = {"shards": len(graph.shards), "alignment": None}
        if known or not latest or latest.manifest["dim"] != order.describe()["dim"]:
            return fill(order, self.request, self.launcher, self._urls) | night
        order = dataclasses.replace(order, out=self.work.folder / "unrotated")
        content, stages = fill(order, self.request, self.launcher, self._urls) | night, self._stages()
        with self.work.staged.recording() as files:
            alignment = align(Embeddings(order.out, content), latest, self.work.staged, stages)
        log.info(
            "The model is new. Its rotation raises the mean cosine with {date}'s vectors from {cosine_before:.3f} "
            "to {cosine_after:.3f}, over {common_nodes:,} nodes.".format(date=latest.manifest["date"], **alignment)
        )
        turned = {"alignment": alignment, "rotated": True, "space": latest.manifest["space"]}
        return content | turned | {"contents": files | stages.written}

    def _feature_shift(self, graph: Graph) -> dict[str, Any]:
        vocabularies = self.model["encoding"]["vocabularies"]
        if not graph.features and not vocabularies:
            return {"value": 0.0, "column": None, "aspect": None}
        training = safetensors.numpy.load(Inventory.of(Folder(self.request.model), "model", self.model).read(WEIGHTS))[
            PROFILE
        ]
        value, column, aspect = largest_shift(training, profile_of(graph, vocabularies))
        name = graph.feature_name(column) if column < graph.features else list(vocabularies)[column - graph.features]
        return {"value": value, "column": name, "aspect": aspect}


def _plan(inputs: Inputs, settings: PartitionSettings, names: dict[str, Any] | None) -> Plan:
    with contextlib.suppress(InputError):  # labels only colour the report's map, and tonight's tables may have none
        return Plan.of(inputs, settings, names)
    try:
        return Plan.of(inputs, dataclasses.replace(settings, label_column=""), names)
    except InputError as error:
        raise InputError(
            f"{error} (`nightly` takes those flags from the model: mend the table, or train again.)"
        ) from None
