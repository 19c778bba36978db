"""`sagepipe explain`: why a model predicts what it does for one node."""

import functools

from jobs.common import JobSettings, Result, job
from partitioning.formats.manifest import ModelManifest
from partitioning.io import Folder, InputError, Location, setting
from pipeline.config.settings import CacheSettings, LayerSettings, ThresholdSettings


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
    from jobs.commands.embed import EmbedSettings, embed_spec
    from partitioning.io.machine import machine_memory
    from partitioning.tables.ids import as_json, hash_named

    settings = EmbedSettings(layer=request.layer, at=request.at, **request.values(ThresholdSettings))
    folder = Folder(request.model)
    spec = embed_spec(Folder(request.graph), folder, ModelManifest.read(folder), folder, settings)
    if not spec.model.predicts:
        raise InputError(f"{spec.model_folder} learnt from no labels, so it has no prediction to explain.")
    node_set = spec.graph.node_sets[name := spec.model.target_type]
    if (nodes := node_set.find(hash_named([str(request.id)])))[0] < 0:
        raise InputError(f"{spec.graph.folder} has no {name} with the id {request.id!r}. Check its spelling.")
    import torch

    from pipeline.explanations import explain as analysis
    from pipeline.inference.id_files import read_id_vectors
    from pipeline.inference.saved_model import load_saved_model
    from pipeline.inference.scratch import Scratch
    from pipeline.inference.subgraph import Subgraph

    model, id_vectors = (
        load_saved_model(spec.model_folder, spec.model),
        functools.partial(read_id_vectors, spec.model_folder, spec.model),
    )
    scratch = Scratch(request.cache_folder, machine_memory() // 2, torch.device("cpu"))
    near = Subgraph.around({name: nodes}, spec.graph, model, id_vectors, scratch, spec.at)
    found = run_here(lambda: analysis.explain(near, spec.model, int(nodes[0]), request.top), None)
    return {"path": spec.model_folder.url, "id": as_json(node_set.take(nodes, "id")[0]), **found}
