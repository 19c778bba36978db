"""`sagepipe demo`: the whole job on a small synthetic graph."""

from jobs.commands.run import run
from jobs.common import LaunchSettings, OutputSettings, Result, job
from partitioning.io import Folder, InputError, Location, log, setting
from partitioning.io.storage import reading_parquet
from pipeline.config.settings import WorkerSettings

_NODES = 4000
_EDGES = 24_000
_FEATURES = 32
_TOPICS = ["art", "food", "music", "science", "sport"]


class DemoRequest(LaunchSettings, OutputSettings, WorkerSettings):
    out: Location = setting("Gets the tables and all results.", default="sagepipe-demo", metavar="DIR")


@job(DemoRequest)
def demo(request: DemoRequest) -> Result:
    """Run the whole job on a small synthetic graph, through two Ray workers on CPUs. Nothing is downloaded.

    Examples:
      sagepipe demo
      sagepipe demo --out /tmp/demo --workers 1
    """
    tables = Folder(request.out) / "synthetic"
    _write_tables(tables)
    log.info("A synthetic graph is in %s. Its scores say nothing about real data.", tables)
    chosen = {"workers": request.workers or 2, "device": "cpu" if request.device == "auto" else request.device}
    given = {name: value for name, value in request.values(DemoRequest).items() if name in request.given}
    settings: Result = given | chosen | {"out": request.out}
    return run(nodes=f"{tables}/nodes.parquet", edges=f"{tables}/edges.parquet", epochs=5, predictions=True, **settings)


def _write_tables(folder: Folder) -> None:
    """Writes nodes with a topic that their own features only hint at, and that most of their neighbours have too."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng = np.random.default_rng(0)
    topic = np.arange(_NODES) % len(_TOPICS)
    features = 0.25 * rng.standard_normal((len(_TOPICS), _FEATURES))[topic] + rng.standard_normal((_NODES, _FEATURES))
    ids = np.array([f"page-{number}" for number in range(_NODES)])
    src, dst = rng.integers(_NODES, size=(2, _EDGES))
    dst = np.where(rng.random(_EDGES) < 0.7, dst - topic[dst] + topic[src], dst)
    nodes = {"id": ids, "features": list(features.astype(np.float32)), "label": np.array(_TOPICS)[topic]}
    tables = {"nodes.parquet": pa.table(nodes), "edges.parquet": pa.table({"src": ids[src], "dst": ids[dst]})}
    present = [name for name in tables if folder.exists(name)]
    for name in present:
        with reading_parquet(folder.url_of(name), "Give another --out.") as file:
            if file.read().to_pydict() != tables[name].to_pydict():
                raise InputError(f"{folder.url_of(name)} is not the demo's table. Move it, or give another --out.")
    for name in tables.keys() - present:
        with folder.writing(name) as path:
            pq.write_table(tables[name], path)
