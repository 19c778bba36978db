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
    import numpy as np

    from partitioning.formats.graph import Graph
    from partitioning.formats.id_hashes import hash_ids
    from partitioning.formats.nights import open_embeddings
    from partitioning.tables.ids import hash_named, named_ids, refuse_absent
    from pipeline.search.spec import SearchSpec

    graph, embeddings = Graph.open(Folder(request.graph)), open_embeddings(Folder(request.embeddings))
    spec = SearchSpec.along(
        graph, embeddings, request.relation, k=request.k, out=Folder(request.out), approximate=request.approximate
    )
    if isinstance(request.only, tuple):
        ids = named_ids(list(map(str, request.only)), graph.manifest.relations[str(spec.relation)].tables.src_column)
        only, sources = hash_named(ids), spec.sources
        found = [np.isin(only, hash_ids(sources.read(name, ["id"])[0].combine_chunks())) for name in sources.files]
        refuse_absent(
            ids, np.any(found, axis=0), f"the type {sources.node_type} of " * graph.typed + str(embeddings.folder)
        )
        spec = replace(spec, only=only)
    return make_recommendations(replace(spec, linked_in=None) if request.include_linked else spec, request)


def make_recommendations(spec: "SearchSpec", request: SearchSettings) -> Result:
    """Produces the folder of a search, and returns the command's result."""
    embeddings, graph = spec.sources, spec.linked_in
    made_from: dict[str, Any] = {
        "set of embeddings": fingerprint([embeddings.manifest.made_from, embeddings.manifest.contents]),
        "graph": graph and graph.manifest.fingerprint,
        "set of --only ids": None if spec.only is None else fingerprint(spec.only.tolist()),
        "--type": embeddings.node_type,
        "--relation": spec.relation,
        "--include-linked": not graph,
        "--k": spec.k,
        "--approximate": spec.approximate,
    }

    def make(staging: StagingArea) -> RecommendationsManifest:
        urls = shared_files(staging, embeddings.folder, *([graph.folder] if graph else []))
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
