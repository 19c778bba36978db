"""`sagepipe recommend`: each source's top destinations."""

import functools
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from jobs.cluster.launcher import Launcher, run_here
from jobs.common import LaunchSettings, OutputSettings, Result, job
from jobs.output.produce import produce, shared_files
from jobs.output.staging import StagingArea
from partitioning.formats.layout import PAIR_HEAD
from partitioning.formats.manifest import ModelManifest, RecommendationsManifest, TableSchema
from partitioning.io import Folder, InputError, Location, Settings, fingerprint, log, setting
from partitioning.io.settings import Frame
from pipeline.config.settings import RelationSettings, WorkerSettings

if TYPE_CHECKING:
    from partitioning.formats.embeddings import Embeddings
    from partitioning.formats.graph import Graph
    from pipeline.search.spec import SearchSpec

MAX_K = 10_000


class SearchSettings(LaunchSettings, OutputSettings, WorkerSettings):
    """The settings of a top-k search, which `similar` and `nightly` have too."""

    approximate: bool = setting(
        "Use approximate nearest-neighbour search (faiss), for very many candidates. Its recall against exact search "
        "is reported.",
        default=False,
    )


class RankingSettings(Settings):
    """What may be recommended, in `recommend`, `run` and `nightly`."""

    candidates: Location | Frame | None = setting(
        "Recommend only the ids in this table's column `id`, such as the items in stock.", default=None, metavar="TABLE"
    )
    include_linked: bool | None = setting(
        "Also recommend nodes that the source already has an edge to, such as items bought before. [default: on if "
        "repeated pairs are common in the data]",
        default=None,
    )

    def stock(self, schema: TableSchema, relation: str) -> list[str] | None:
        """Reads the ids of --candidates."""
        from partitioning.tables.ids import listed_ids

        if self.candidates is None:
            return None
        return listed_ids(str(self.candidates), schema.relations[relation].tables.dst_column, "--candidates")


class RankingRequest(SearchSettings, RankingSettings):
    """All settings of a search along a relation."""


class RecommendStageSettings(RankingRequest):
    """The settings by which `run` and `nightly` recommend too."""

    recommend: int | None = setting(
        "Also write the top K recommendations for each source node, such as each user.",
        default=None,
        low=1,
        high=MAX_K,
        metavar="K",
    )

    def check_recommend_is_given(self) -> None:
        """Refuses the flags that would otherwise be ignored."""
        from pipeline.search.spec import check_approximate

        given = [*self.changed(RankingSettings), *(["--approximate"] if self.approximate else [])]
        if given and not self.recommend:
            raise InputError(f"{given[0]} is for --recommend. Give that too, or leave it out.")
        check_approximate(self.approximate)


class RecommendRequest(RankingRequest, RelationSettings):
    graph: Location = setting("The graph folder, which supplies the relation and its existing edges.", metavar="GRAPH")
    embeddings: Location = setting(
        "The embeddings folder that `embed` wrote, or the --root folder of `nightly`.", metavar="EMBEDDINGS"
    )
    out: Location = setting(
        "The output folder, for Parquet files with the columns src, dst, rank, score and reason.", metavar="DIR"
    )
    model: Location | None = setting(
        "The model that made the embeddings. Its ranking network (the pair head) then orders the results. [default: "
        "order by cosine similarity]",
        default=None,
        metavar="MODEL",
    )
    k: int = setting("How many recommendations to write for each source node.", default=20, low=1, high=MAX_K)
    only: Location | tuple[str | int, ...] | list[Any] | None = setting(
        "Recommend only for these source nodes: ids such as a,b,c, or a table of ids, or a .txt file with one id on "
        "each line.",
        default=None,
        metavar="IDS",
    )


@job(RecommendRequest)
def recommend(request: RecommendRequest) -> Result:
    """Write the top recommendations for each source node of a relation, such as items for each user.

    Examples:
      sagepipe recommend --graph out/graph --embeddings out/embeddings --model out/model --out top
      sagepipe recommend --graph out/graph --embeddings out/embeddings --model out/model --out few --k 5 --only 17,42
      sagepipe recommend --graph out/graph --embeddings out/embeddings --out top --approximate --workers 4
    """
    from partitioning.formats.graph import Graph
    from partitioning.formats.nights import open_embeddings

    graph = Graph.open(Folder(request.graph))
    embeddings = open_embeddings(Folder(request.embeddings))
    model = None
    if request.model is not None:
        model = (Folder(request.model), ModelManifest.read(Folder(request.model)))
    spec = plan_search(request, graph, embeddings, model, request.relation, request.k, Folder(request.out))
    spec = with_stock(spec, request.stock(graph.manifest, str(spec.relation)))
    if isinstance(request.only, tuple):
        spec = _with_only(spec, graph, [str(name) for name in request.only])
    with Launcher(request) as launcher:
        return make_recommendations(spec, request, launcher)


def plan_search(
    request: RankingRequest,
    graph: "Graph",
    embeddings: "Embeddings",
    model: tuple[Folder, ModelManifest] | None,
    relation: str | None,
    k: int,
    out: Folder,
) -> "SearchSpec":
    """Returns the search for every source's recommendations, or refuses it."""
    from pipeline.search.spec import SearchSpec

    spec = SearchSpec.along(
        graph,
        embeddings,
        relation,
        k=k,
        out=out,
        include_linked=request.include_linked,
        approximate=request.approximate,
    )
    return spec.ranked_by(*model) if model else spec


def with_stock(spec: "SearchSpec", stock: list[str] | None) -> "SearchSpec":
    return spec if stock is None else spec.in_stock(stock)


def _with_only(spec: "SearchSpec", graph: "Graph", only: list[str]) -> "SearchSpec":
    """Returns the search for just the sources that --only names. One that has no embedding gets what is popular."""
    import pyarrow as pa

    from partitioning.formats.id_hashes import hash_ids
    from partitioning.tables.ids import hash_named, named_ids
    from pipeline.search.spec import has_embeddings

    ids = named_ids(only, graph.manifest.relations[str(spec.relation)].tables.src_column)
    hashes = hash_named(ids)
    is_found = has_embeddings(spec.sources, hashes)
    if is_found.all():
        return replace(spec, only=hashes)

    names = pa.array(ids).filter(~is_found)
    for name in names.to_pylist():
        if name in only and name.lower().endswith((".csv", ".tsv", ".txt", ".parquet")):
            raise InputError(f"--only: {name} does not exist. Check the path.")
    id_type = spec.sources.read(spec.sources.files[0], ["id"])["id"].type
    try:
        unknown = names.cast(id_type)
    except pa.ArrowException as error:
        raise InputError(
            f"--only: the ids of {spec.sources.folder} are {id_type}, and one of these is not. {error}"
        ) from None
    is_respelt = hash_ids(unknown) != hashes[~is_found]
    if is_respelt.any():
        place = int(is_respelt.argmax())
        raise InputError(f"--only: the ids are {id_type}, so write {names[place].as_py()!r} as {unknown[place]}.")
    log.warning(
        f"--only: {len(names):,} of {len(ids):,} ids have no embedding, such as {names[0].as_py()!r}. They get the "
        "most popular recommendations, and are marked in the column cold_start."
    )
    return replace(spec, only=hashes, unknown=unknown)


def ranking_inputs(
    model: ModelManifest | None, include_linked: bool | None, stock: Iterable[Any] | None
) -> dict[str, Any]:
    """Returns the entries of `made_from` for how results are ranked. Each is absent at its default."""
    inputs: dict[str, Any] = {}
    if model and model.ranking:
        inputs["pair head"] = fingerprint([model.contents.get(PAIR_HEAD), model.as_json("ranking")])
    if include_linked is not None:
        inputs["--include-linked" if include_linked else "--no-include-linked"] = True
    if stock is not None:
        inputs["set of --candidates"] = fingerprint(list(stock))
    return inputs


def make_recommendations(spec: "SearchSpec", request: SearchSettings, launcher: Launcher) -> Result:
    """Produces the folder of a search, and returns the command's result."""
    embeddings = spec.sources
    made_from: dict[str, Any] = {
        "set of embeddings": fingerprint([embeddings.manifest.made_from, embeddings.manifest.contents]),
        "graph": spec.graph.manifest.fingerprint if spec.graph else None,
        "set of --only ids": None if spec.only is None else fingerprint(spec.only.tolist()),
        "--type": embeddings.node_type,
        "--relation": spec.relation,
        "--include-linked": not spec.graph,
        "--k": spec.k,
        "--approximate": spec.approximate,
    }
    stock = None if spec.stock is None else spec.stock.tolist()
    made_from |= ranking_inputs(spec.model[1] if spec.model else None, spec.include_linked, stock)
    inputs = [embeddings.folder]
    if spec.graph:
        inputs.append(spec.graph.folder)
    if spec.model:
        inputs.append(spec.model[0])

    def make(staging: StagingArea) -> RecommendationsManifest:
        return write_recommendations(
            replace(spec, out=staging.staged), request, launcher, shared_files(staging, *inputs)
        )

    manifest = produce(spec.out, RecommendationsManifest, made_from, request, make)
    return {"path": spec.out.url, **manifest.summary()}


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
