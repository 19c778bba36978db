"""`sagepipe explain`: why a model predicts what it does for one node."""

import functools
from typing import TYPE_CHECKING, Any

from jobs.common import JobSettings, Result, job
from partitioning.io import Folder, InputError, Location, setting
from pipeline.config.run_settings import InferenceSettings
from pipeline.config.settings import CacheSettings, LayerSettings, ThresholdSettings

if TYPE_CHECKING:
    from pipeline.config.embed_spec import EmbedSpec


class ExplainRequest(JobSettings, CacheSettings, ThresholdSettings, LayerSettings):
    id: str | int = setting("The node, of the type that the model predicts for.", kw_only=False)
    graph: Location = setting("What `partition` wrote. The model need not have seen it.", metavar="GRAPH")
    model: Location = setting("What `train` wrote, from labels.", metavar="MODEL")
    at: str | float | None = setting(
        "As of this time, from the edges before it. [default: after the last]", default=None, metavar="TIME"
    )
    top: int = setting("How many of each list to show.", default=10, low=1, high=1_000_000)


@job(ExplainRequest)
def explain(request: ExplainRequest) -> Result:
    """Show which features and neighbours account for the prediction for ID.

    Examples:
      sagepipe explain --graph graph --model model 42
      sagepipe explain --graph graph --model model --at 2026-01-31 --top 3 --json 42
    """
    from jobs.cluster.launcher import run_here
    from partitioning.formats.graph import Graph
    from partitioning.tables.ids import as_json, hash_named
    from pipeline.config.embed_plan import open_model, plan_embedding

    settings = InferenceSettings(layer=request.layer, at=request.at, **request.values(ThresholdSettings))
    folder = Folder(request.model)
    spec = plan_embedding(settings, Graph.open(Folder(request.graph)), folder, open_model(settings, folder), folder)
    if not spec.model.predicts:
        raise InputError(f"{spec.model_folder} learnt from no labels, so it has no prediction to explain.")
    node_set = spec.graph.node_sets[spec.model.target_type]
    nodes = node_set.find(hash_named([str(request.id)]))
    if nodes[0] < 0:
        raise InputError(f"{spec.graph.folder} has no {node_set.type} with the id {request.id!r}. Check its spelling.")
    explanation = run_here(functools.partial(_explain_node, request, spec, int(nodes[0])), None)
    return {"path": spec.model_folder.url, "id": as_json(node_set.take(nodes, "id")[0]), **explanation}


def _explain_node(request: ExplainRequest, spec: "EmbedSpec", node: int) -> dict[str, Any]:
    """Imports torch, which takes seconds, so it is called only once the request is known to be right."""
    from partitioning.io.machine import machine_memory
    from pipeline.explanations.explain import explain_node
    from pipeline.inference.id_files import SavedIdVectors
    from pipeline.inference.local import LocalSource
    from pipeline.inference.saved_model import load_saved_model
    from pipeline.inference.scratch import Scratch
    from pipeline.stores import HOST

    model = load_saved_model(spec.model_folder, spec.model)
    scratch = Scratch(request.cache_folder, machine_memory() // 2, HOST)
    source = LocalSource.of_stored(spec.graph, SavedIdVectors(spec.model_folder, spec.model), scratch)
    return explain_node(model, spec.model, source, spec.graph, node, spec.at, request.top)
