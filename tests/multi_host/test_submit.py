"""Submitted jobs on hosts that share nothing but S3. `pytest --full tests/multi_host/test_submit.py` has three."""

import json
import re

import pytest

from benchmarks.archives import write_reddit
from tests.graphs import ROOT
from tests.multi_host.hosts import Network, wait_for
from tests.s3 import S3Server

pytestmark = pytest.mark.timeout(0)  # these wait on progress, however slow the machine

RUNS = """
import os, requests, sys
print(requests.get(sys.argv[1], headers={"Authorization": "Bearer " + os.environ["RAY_AUTH_TOKEN"]}).text)
"""
PUT = "import s3fs, sys; s3fs.S3FileSystem().put(sys.argv[1], sys.argv[2])"
IDS = "import pandas, sys; print(sorted(pandas.read_parquet(sys.argv[1])['id']))"


@pytest.fixture(scope="module")
def network(tmp_path_factory, full):
    with Network(3 if full else 2) as network:
        server = network.enter_context(
            S3Server(tmp_path_factory.mktemp("s3"), network.laptop.ip, network.laptop.prefix)
        )
        network.environment |= server.environment
        for host in network.hosts:
            host.start_ray(cpus=1)
        yield network


def submit(network, *words, status=0, env=None):
    result = network.laptop.run("sagepipe", "submit", "--address", f"http://{network.head.ip}:8265", *words, env=env)
    assert (result.returncode, "Traceback" in result.stderr) == (status, False), result.stderr
    return result


def test_the_reddit_sequence(network, tmp_path, full):
    """With --full it goes on to jobs that cannot start, and stops one."""
    write_reddit(tmp_path / "reddit.zip", 3000, 30_000, 20)
    network.laptop.run("python", "-c", PUT, tmp_path / "reddit.zip", "lake/reddit.zip").check_returncode()
    submit(network, "--", "dataset", "reddit", "--from", "s3://lake/reddit.zip", "--out", "s3://lake/reddit")
    tables = "--nodes", "s3://lake/reddit/nodes", "--edges", "s3://lake/reddit/edges"
    submit(network, "--", "partition", *tables, "--out", "s3://lake/graph")

    network.laptop.run("cp", ROOT / "recipes" / "paper.yaml", "only-here.yaml").check_returncode()
    train = "--job-id", "train", "--", "train", "--graph", "s3://lake/graph", "--out", "s3://lake/model", "--json"
    train += "--config", "only-here.yaml", "--store", "partitioned", "--no-report"
    submit(network, "--detach", *train)
    attached = submit(network, *train)
    assert "Attaching to job train." in attached.stderr
    assert "Epoch 10: loss" in attached.stderr
    assert json.loads(attached.stdout)["workers"] == len(network.hosts)
    shown = network.laptop.run("python", "-c", RUNS, f"http://{network.head.ip}:8265/api/train/v2/runs/v1").stdout
    (run,) = json.loads(shown)["train_runs"]
    assert (run["name"][:14], run["status"]) == ("sagepipe-train", "FINISHED")
    reports = network.head.run("sh", "-c", "cat session_latest/logs/train/ray-train-app-worker-*").stdout
    assert re.findall(r"TrainingReport.*'epoch': (\d+).*'val_micro_f1'", reports) == [str(n) for n in range(1, 11)]
    assert "another command" in submit(network, *train, "--seed", 1, status=2).stderr

    embed = "embed", "--graph", "s3://lake/graph", "--model", "s3://lake/model", "--out", "s3://lake/embeddings"
    plain = network.laptop.run(
        "ray", "job", "submit", "--address", f"http://{network.head.ip}:8265", "--", "sagepipe", *embed
    )
    assert plain.returncode == 0, plain.stdout + plain.stderr
    assert network.laptop.run("python", "-c", IDS, "s3://lake/embeddings").stdout == f"{list(range(3000))}\n"
    assert all(host.run("ls", "cache/sagepipe/arrays-1").stdout for host in network.hosts)

    if not full:
        return
    on_gpus = "--", *embed[:-1], "s3://lake/more", "--device", "cuda"
    late = submit(network, *on_gpus, "--wait-seconds", 1, status=1).stderr
    assert "did not provide 1 worker with 1 CPU and a GPU within 1 s" in late
    assert "and 0 GPUs" in late
    unshared = submit(network, "--", "partition", *tables, "--out", f"{network.home}/graph", status=2).stderr
    assert f"does not see {network.home}/graph/_work/" in unshared

    submit(network, "--job-id", "waits", "--detach", *on_gpus)
    wait_for(lambda: "Starting 1 worker" in submit(network, "--job-id", "waits", "--logs").stdout, "its start")
    assert submit(network, "--job-id", "waits", "--status").stdout == "job waits: running\n"
    assert submit(network, "--job-id", "waits", "--stop").stdout == "job waits: stopped\n"


@pytest.mark.long
def test_a_job_ends_itself_at_its_deadline_and_a_rerun_has_only_its_own_output(network):
    edges = f"{network.home}/edges"
    network.laptop.run("touch", edges).check_returncode()
    job = "--job-id", "again", "--deadline-seconds", 8, "--", "info", edges
    assert "exists only where" in submit(network, *job, status=2).stderr
    network.head.run(
        "sh", "-c", f"mkdir {edges} && mkfifo {edges}/_manifest.json"
    ).check_returncode()  # reading it hangs
    hung = submit(network, *job, status=1).stderr
    assert "Job again failed: its deadline has passed" in hung
    assert "exists only where" not in hung + submit(network, "--job-id", "again", "--logs").stdout


def test_paths_of_the_laptop_and_a_wrong_token_are_refused(network):
    network.laptop.run("mkdir", "graph").check_returncode()
    assert "a path on this machine" in submit(network, "--", "info", "graph", status=2).stderr
    network.laptop.run("mkdir", "-p", "a b/$(c)").check_returncode()
    refused = submit(network, "--", "info", f"{network.home}/a b/$(c)", status=2).stderr
    assert "a b/$(c) exists only where the job was submitted" in refused
    assert "RAY_AUTH_TOKEN" in submit(network, "--", "doctor", status=2, env={"RAY_AUTH_TOKEN": "wrong"}).stderr
