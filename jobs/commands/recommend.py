"""`sagepipe recommend`: each source's top destinations, from their embeddings."""

import functools
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from jobs.cluster.launcher import Launcher, run_here
from jobs.common import LaunchSettings, OutputSettings, Result, job
from jobs.output.produce import produce, shared_files
from jobs.output.staging import StagingArea
from partitioning.formats.manifest import RecommendationsManifest
from partitioning.io import Folder, Location, fingerprint, setting
from pipeline.config.settings import RelationSettings, WorkerSettings

if TYPE_CHECKING:
    from partitioning.formats.graph import Graph
    from pipeline.search.spec import SearchSpec

MAX_K = 10_000


class SearchSettings(LaunchSettings, OutputSettings, WorkerSettings):
    """The settings of a top-k search, which `similar` and `nightly` have too."""

    approximate: bool = setting("For a large catalogue: search a faiss index, and report its recall.", default=False)


class RecommendRequest(SearchSettings, RelationSettings):
    graph: Location = setting("Has the relation, and the pairs that it links already.", metavar="GRAPH")
    embeddings: Location = setting("What `embed` wrote, or a root of `nightly`.", metavar="EMBEDDINGS")
    out: Location = setting("Gets Parquet files of src, dst, rank and score.", metavar="DIR")
    k: int = setting("How many for each source.", default=20, low=1, high=MAX_K)
    only: Location | tuple[str | int, ...] | list[Any] | None = setting(
        "Just these sources: a,b,c, or a table of ids, or a .txt of one a line.", default=None, metavar="IDS"
    )
    include_linked: bool = setting("Also recommend what a source is linked to already.", default=False)


@job(RecommendRequest)
def recommend(request: RecommendRequest) -> Result:
    """Write each source's top destinations along a relation, such as each user's next items.

    Examples:
      sagepipe recommend --graph out/graph --embeddings out/embeddings --out top
      sagepipe recommend --graph out/graph --embeddings out/embeddings --out few --k 5 --only 17,42
      sagepipe recommend --graph out/graph --embeddings out/embeddings --out top --approximate --workers 4
    """
    from partitioning.formats.graph import Graph
    from partitioning.formats.nights import open_embeddings
    from pipeline.search.spec import SearchSpec

    graph = Graph.open(Folder(request.graph))
    embeddings = open_embeddings(Folder(request.embeddings))
    spec = SearchSpec.along(
        graph, embeddings, request.relation, k=request.k, out=Folder(request.out), approximate=request.approximate
    )
    if isinstance(request.only, tuple):
        spec = _with_only(spec, graph, [str(name) for name in request.only])
    if request.include_linked:
        spec = replace(spec, linked_in=None)
    return make_recommendations(spec, request)


def _with_only(spec: "SearchSpec", graph: "Graph", only: list[str]) -> "SearchSpec":
    """Returns the search for just the sources that --only names. Refuses one that has no embedding."""
    import numpy as np

    from partitioning.formats.id_hashes import hash_ids
    from partitioning.tables.ids import hash_named, named_ids, refuse_absent

    ids = named_ids(only, graph.manifest.relations[str(spec.relation)].tables.src_column)
    hashes = hash_named(ids)
    sources = spec.sources
    is_found = np.zeros(len(hashes), bool)
    for name in sources.files:
        stored_ids = sources.read(name, ["id"])[0].combine_chunks()
        is_found |= np.isin(hashes, hash_ids(stored_ids))
    where = f"the type {sources.node_type} of {sources.folder}" if graph.typed else str(sources.folder)
    refuse_absent(ids, is_found, where)
    return replace(spec, only=hashes)


def make_recommendations(spec: "SearchSpec", request: SearchSettings) -> Result:
    """Produces the folder of a search, and returns the command's result."""
    embeddings = spec.sources
    graph = spec.linked_in
    made_from: dict[str, Any] = {
        "set of embeddings": fingerprint([embeddings.manifest.made_from, embeddings.manifest.contents]),
        "graph": graph.manifest.fingerprint if graph else None,
        "set of --only ids": None if spec.only is None else fingerprint(spec.only.tolist()),
        "--type": embeddings.node_type,
        "--relation": spec.relation,
        "--include-linked": not graph,
        "--k": spec.k,
        "--approximate": spec.approximate,
    }

    def make(staging: StagingArea) -> RecommendationsManifest:
        inputs = [embeddings.folder, graph.folder] if graph else [embeddings.folder]
        urls = shared_files(staging, *inputs)
        with Launcher(request) as launcher:
            return write_recommendations(replace(spec, out=staging.staged), request, launcher, urls)

    manifest = produce(spec.out, RecommendationsManifest, made_from, request, make)
    return {"path": spec.out.url, **manifest.as_json("sources", "rows", "k", "relation", "approximate")}


def write_recommendations(
    spec: "SearchSpec", request: SearchSettings, launcher: Launcher, urls: list[str]
) -> RecommendationsManifest:
    """Writes the files of `spec`, and returns their manifest. A few sources are not worth starting workers for."""
    function = functools.partial(_on_worker, spec, request.on_workers())
    manifest: RecommendationsManifest
    if spec.only is None:
        manifest = launcher.run_on_workers(function, request.device, urls, "recommend", spec.useful_gpus)
    else:
        manifest = run_here(function, request.threads)
    return manifest


def _on_worker(spec: "SearchSpec", settings: WorkerSettings) -> RecommendationsManifest:
    from pipeline.search.search import search

    return search(spec, settings)
