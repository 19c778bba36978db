"""`sagepipe explain`: why a model predicts what it does for one node, or one pair."""

import functools
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from jobs.common import JobSettings, Result, job
from partitioning.io import Folder, InputError, Location, setting
from pipeline.config.run_settings import InferenceSettings
from pipeline.config.settings import CacheSettings, LayerSettings, ThresholdSettings

if TYPE_CHECKING:
    from pipeline.config.embed_spec import EmbedSpec


class SourceSettings(CacheSettings, ThresholdSettings, LayerSettings):
    """The graph and the model that answer about single nodes, which `serve` has too."""

    root: Location | None = setting(
        "The --root folder of `nightly`. Its latest graph and model are used, in place of --graph and --model.",
        default=None,
        metavar="ROOT",
    )
    graph: Location | None = setting(
        "The graph folder that `partition` wrote. It may differ from the training graph.", default=None, metavar="GRAPH"
    )
    model: Location | None = setting("The model folder that `train` wrote.", default=None, metavar="MODEL")

    def check_source(self) -> None:
        has_both = self.graph is not None and self.model is not None
        has_neither = self.graph is None and self.model is None
        if not (has_both if self.root is None else has_neither):
            raise InputError("Give either --root, or both --graph and --model.")

    def inference_settings(self, at: str | float | None = None) -> InferenceSettings:
        return InferenceSettings(layer=self.layer, at=at, **self.values(ThresholdSettings))

    def plan(self, at: str | float | None = None) -> "EmbedSpec":
        """Opens the graph and the model, and refuses them if they do not fit."""
        from partitioning.formats.graph import Graph
        from partitioning.formats.nights import Root
        from pipeline.config.embed_plan import open_model, plan_embedding, plan_of_night

        settings = self.inference_settings(at)
        if self.root is not None:
            root = Root(Folder(self.root))
            return plan_of_night(settings, root, root.latest())
        folder = Folder(str(self.model))
        return plan_embedding(
            settings, Graph.open(Folder(str(self.graph))), folder, open_model(settings, folder), folder
        )


class ExplainRequest(JobSettings, SourceSettings):
    id: str | int = setting("The node, of the type that the model predicts for, or an edge's source.", kw_only=False)
    dst: str | int | None = setting(
        "If the labels are on edges: the id of the edge's destination. ID is then its source.",
        default=None,
        metavar="ID",
    )
    at: str | float | None = setting(
        "Explain as of this time, using only earlier edges. [default: after the last edge; with --root, the night's "
        "time; with --dst, the time of the pair's latest edge]",
        default=None,
        metavar="TIME",
    )
    top: int = setting("How many features and how many neighbours to show.", default=10, low=1, high=1_000_000)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_source()


@job(ExplainRequest)
def explain(request: ExplainRequest) -> Result:
    """Show which features and neighbours contribute most to the prediction for the node ID.

    Examples:
      sagepipe explain --graph graph --model model 42
      sagepipe explain --root nights 42
      sagepipe explain --graph graph --model model --at 2026-01-31 --top 3 --json 42
      sagepipe explain --graph graph --model model --dst 7 42
    """
    from jobs.cluster.launcher import run_here
    from partitioning.tables.ids import as_json, hash_named
    from pipeline.config.pair_plan import time_of_pair

    spec = request.plan(request.at)
    if not spec.model.predicts:
        raise InputError(f"{spec.model_folder} learnt from no labels, so it has no prediction to explain.")
    relation = spec.model.labelled_relation
    if relation and request.dst is None:
        raise InputError(
            f"{spec.model_folder} predicts for edges. Give the source as ID, and the destination as --dst."
        )
    if not relation and request.dst is not None:
        raise InputError(f"{spec.model_folder} predicts for nodes, and not for edges. Leave out --dst.")

    asked = {"id": (spec.model.target_type, request.id)}
    if relation and request.dst is not None:
        asked["dst"] = (spec.model.relations[relation].ends[1], request.dst)
    result: Result = {"path": spec.model_folder.url}
    nodes = []
    for name, (node_type, node_id) in asked.items():
        node_set = spec.graph.node_sets[node_type]
        found = node_set.find(hash_named([str(node_id)]))
        if found[0] < 0:  # a table may spell the id 17850 as 17850.0
            found = node_set.find(hash_named([str(node_id).removesuffix(".0")]))
        if found[0] < 0:
            raise InputError(f"{spec.graph.folder} has no {node_type} with the id {node_id!r}. Check its spelling.")
        nodes.append(int(found[0]))
        result[name] = as_json(node_set.take(found, "id")[0])
    if request.root is not None and request.at is None and not relation:
        _refuse_unpublished(Folder(request.root), spec, nodes[0], result["id"])
    if relation and request.at is None:
        spec = replace(spec, at=time_of_pair(spec.graph, relation, nodes[0], nodes[1], spec.at))
    if relation and spec.at is not None and spec.graph.manifest.timeline:
        result["time"] = spec.graph.manifest.timeline.show(spec.at)
    return result | run_here(functools.partial(_explain, request, spec, nodes), None)


def _refuse_unpublished(root: Folder, spec: "EmbedSpec", node: int, node_id: Any) -> None:
    """A night leaves out the nodes that are inactive or do not exist yet, and the model has learnt from none such."""
    from partitioning.formats.nights import Root

    night = Root(root).latest()
    if node in night.nodes_left_out(spec.graph, spec.model.target_type):
        raise InputError(
            f"The night of {night.manifest.date} has no score for {node_id!r}, which was not active or did not exist "
            "yet. To score it all the same, give --at."
        )


def _explain(request: ExplainRequest, spec: "EmbedSpec", nodes: list[int]) -> dict[str, Any]:
    """Imports torch, which takes seconds, so it is called only once the request is known to be right."""
    from partitioning.io.machine import machine_memory
    from pipeline.explanations.explain import explain_node, explain_pair
    from pipeline.inference.id_files import SavedIdVectors
    from pipeline.inference.local import LocalSource
    from pipeline.inference.saved_model import load_saved_model
    from pipeline.inference.scratch import Scratch
    from pipeline.stores import HOST

    model = load_saved_model(spec.model_folder, spec.model)
    scratch = Scratch(request.cache_folder, machine_memory() // 2, HOST)
    source = LocalSource.of_stored(spec.graph, SavedIdVectors(spec.model_folder, spec.model), scratch)
    if spec.model.labelled_relation:
        return explain_pair(model, spec.model, source, spec.graph, (nodes[0], nodes[1]), spec.at, request.top)
    return explain_node(model, spec.model, source, spec.graph, nodes[0], spec.at, request.top)
