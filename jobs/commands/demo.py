"""`sagepipe demo`: the whole job on a small made-up graph, and a made-up shop to try next."""

from typing import TYPE_CHECKING

from jobs.commands.run import run
from jobs.common import LaunchSettings, OutputSettings, Result, job
from partitioning.io import Folder, InputError, Location, log, setting
from partitioning.io.storage import reading_parquet
from pipeline.config.settings import WorkerSettings

if TYPE_CHECKING:
    import pyarrow as pa


class DemoRequest(LaunchSettings, OutputSettings, WorkerSettings):
    out: Location = setting(
        "The output folder, for the tables and all results.", default="sagepipe-demo", metavar="DIR"
    )


@job(DemoRequest)
def demo(request: DemoRequest) -> Result:
    """Run the whole job on a small made-up graph, and leave a made-up shop to try.

    It uses two Ray workers on CPUs. Nothing is downloaded.

    Examples:
      sagepipe demo
      sagepipe demo --out /tmp/demo --workers 1
    """
    from partitioning.datasets import made_up

    tables = Folder(request.out) / "synthetic"
    shop = Folder(request.out) / "shop"
    _write_tables(tables, made_up.linked_pages())
    _write_tables(shop, made_up.shop())
    if not shop.exists("schema.yaml"):  # the user may have added a question
        shop.write("schema.yaml", made_up.SHOP_SCHEMA.encode())
    log.info("A made-up graph is in %s. Its scores say nothing about real data.", tables)
    chosen = {"workers": request.workers or 2, "device": "cpu" if request.device == "auto" else request.device}
    given = {name: value for name, value in request.values(DemoRequest).items() if name in request.given}
    settings: Result = given | chosen | {"out": request.out}
    return run(nodes=f"{tables}/nodes.parquet", edges=f"{tables}/edges.parquet", epochs=5, predictions=True, **settings)


def _write_tables(folder: Folder, tables: dict[str, "pa.Table"]) -> None:
    """Writes those that are missing, and refuses any other file of the same name."""
    import pyarrow.parquet as pq

    present = [name for name in tables if folder.exists(name)]
    for name in present:
        with reading_parquet(folder.url_of(name), "Give another --out.") as file:
            if file.read().to_pydict() != tables[name].to_pydict():
                raise InputError(f"{folder.url_of(name)} is not the demo's table. Move it, or give another --out.")
    for name in tables.keys() - present:
        with folder.writing(name) as path:
            pq.write_table(tables[name], path)
