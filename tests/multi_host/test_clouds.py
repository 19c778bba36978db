"""Jobs on emulators of Google's and Azure's stores, in a network namespace that has no way out."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.graphs import communities, write_tables
from tests.multi_host.hosts import Network, wait_for

KEY = "a2V5"
JOBS = """
import sys, fsspec, sagepipe
from partitioning.io.storage import Folder
local, url = Folder(sys.argv[1]), sys.argv[2]
fsspec.url_to_fs(url)[0].mkdir("lake")
for name in local.files():
    Folder(url).write(name, local.read(name))
tables = {"nodes": f"{url}/nodes", "edges": f"{url}/edges/*.parquet"}
job = tables | {"dim": 4, "epochs": 1, "no_report": True}
sagepipe.run(**job, out=f"{url}/out", parts=2)
sagepipe.run(**job, out=f"{url}/out", parts=1, overwrite=True)
for date in ("2026-01-01", "2026-01-02"):
    sagepipe.nightly(**tables, model=f"{url}/out/model", root=f"{url}/root", date=date, keep=1)
assert sagepipe.info(f"{url}/root", verify=True)["nights"] == ["2026-01-02"]
assert sagepipe.info(f"{url}/out", verify=True)["graph"]["inputs"]["nodes"] == job["nodes"]
print(*(Folder(url) / "out/embeddings").files())
"""
FORBIDS = """
import http.server
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(403)
    do_HEAD = do_GET
http.server.HTTPServer(("127.0.0.1", 9000), Handler).serve_forever()
"""
AZURITE = Path(sys.prefix, "azurite/node_modules/.bin/azurite-blob")
ON_GCS = {
    "STORAGE_EMULATOR_HOST": "http://127.0.0.1:9000",
    "FSSPEC_GS": json.dumps({"token": "anon", "project": "test"}),
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
}
ON_AZURE = {
    "AZURITE_ACCOUNTS": f"account:{KEY}",
    "AZURE_STORAGE_CONNECTION_STRING": f"AccountName=account;AccountKey={KEY};BlobEndpoint=http://127.0.0.1:9000/account",
}


def serve(host, *command, env=None):
    host.start(*command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    wait_for(lambda: not host.run("bash", "-c", "echo > /dev/tcp/127.0.0.1/9000").returncode, "its start", pause=0.3)


@pytest.fixture
def host():
    with Network(0) as network:
        yield network.laptop


@pytest.mark.parametrize(
    "url", ["gs://lake/x", pytest.param("abfss://lake@account.dfs.core.windows.net/x", marks=pytest.mark.long)]
)
def test_jobs_and_nights(host, tmp_path, url):
    if url.startswith("gs"):
        serve(host, "gcp-storage-emulator", "start", "--host=127.0.0.1", "--port=9000", "--in-memory")
    elif AZURITE.exists():
        flags = "--blobPort=9000", "--inMemoryPersistence", "--skipApiVersionCheck", "--disableTelemetry"
        serve(host, AZURITE, *flags, env=ON_AZURE)
    else:
        pytest.skip("Azurite is absent: make .venv/azurite")
    write_tables(tmp_path, *communities(), shards=2)
    result = host.run("python", "-c", JOBS, tmp_path, url, env=ON_GCS | ON_AZURE)
    assert result.stdout.split() == ["_job.json", "_manifest.json", "part-00000.parquet"], result.stderr


@pytest.mark.parametrize("url", ["gs://lake/x", "abfss://lake@account.dfs.core.windows.net/x"])
def test_a_403_is_a_refusal_and_no_outage(host, url):
    serve(host, "python", "-c", FORBIDS)
    result = host.run("sagepipe", "partition", "--edges", url, "--out", "graph", env=ON_GCS | ON_AZURE)
    assert (result.returncode, f"Access was refused at {url}" in result.stderr) == (2, True), result.stderr
    assert "Trying again" not in result.stderr
