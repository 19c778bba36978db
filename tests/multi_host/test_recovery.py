"""Processes and hosts are killed at random moments.

`pytest --full -s tests/multi_host/test_recovery.py` kills twenty.
"""

import glob
import json
import random
import re
import signal
import subprocess

import numpy as np
import pytest

import sagepipe
from tests.graphs import communities, read_embeddings, write_tables
from tests.multi_host.hosts import Network, kill, wait_for
from tests.pipeline.helpers import assert_same_weights, manifest
from tests.worker_group import on_worker_group

pytestmark = pytest.mark.timeout(0)  # these wait on progress, however slow the machine

WORKER = "ray::RayTrainWorker"
NODES, PARTS = 30_000, 128
TRAIN = {"epochs": 2, "batch-size": 128, "dim": 64, "fanouts": "5,5", "dropout": 0.1, "no-report": True}
TRAIN["checkpoint-seconds"] = 0.05
RUNS = [
    {"partition": ["task"], "train": ["worker in a checkpoint"], "embed": ["host"]},
    {"partition": ["driver"], "train": ["host", "worker"], "embed": ["worker"]},
    {"partition": ["host"], "train": ["worker", "worker in a checkpoint"], "embed": ["driver"]},
    {"partition": ["task"], "train": ["driver", "host", "driver"], "embed": ["worker"]},
    {"partition": ["driver"], "train": ["worker in a checkpoint", "worker"], "embed": ["worker"]},
]


class Drill:
    """A head that only drives, and two hosts that work."""

    def __init__(self, network, folder):
        self.model, self.folder, self.random = network, folder, random.Random(0)
        self.tables = write_tables(folder, *communities(NODES, 150_000), shards=4)
        (folder / "train.yaml").write_text(json.dumps(TRAIN))

    def run_unbroken(self):
        """On two workers too, but without Ray, whose every start takes many seconds."""
        graph, model, out = (self.folder / job for job in ("partition", "train", "embed"))
        sagepipe.partition(**self.tables, out=graph, parts=PARTS)
        with on_worker_group(2):
            sagepipe.train(graph=graph, out=model, config=self.folder / "train.yaml")
            sagepipe.embed(graph=graph, model=model, out=out)

    def start(self, job, out, *flags):
        given = {
            "partition": ["--nodes", self.tables["nodes"], "--edges", self.tables["edges"], "--parts", PARTS],
            "train": ["--graph", out / "partition", "--config", self.folder / "train.yaml"],
            "embed": ["--graph", out / "partition", "--model", out / "train"],
        }[job]
        where = ["--address", f"{self.model.head.ip}:6379", *(flags or ["--workers", 2])]
        with (self.folder / "log").open("a") as log:
            command = "sagepipe", job, *given, "--out", out / job, *where
            return self.model.head.start(*command, stdout=log, stderr=log)

    def logged(self):
        """A job that works logs its progress every ten seconds."""
        return (self.folder / "log").stat().st_size

    def finish(self, driver):
        wait_for(lambda: driver.poll() is not None, "the job's end", progress=self.logged)
        assert driver.returncode == 0, (self.folder / "log").read_text()[-5000:]

    def progress(self, job, out):
        if job == "train":
            return max((int(path.name[5:17]) for path in (out / job).glob("_checkpoints/step-*")), default=0)
        pattern = "_work/*/out/" + ("[ne]*/shard-*" if job == "partition" else "part-*")
        return len({path.split("/out/")[1] for path in glob.glob(pattern, root_dir=out / job)})

    def await_moment(self, driver, job, out):
        goal = self.progress(job, out) + self.random.randint(*{"train": (40, 120), "embed": (1, 30)}.get(job, (1, 150)))
        wait_for(
            lambda: driver.poll() is not None or self.progress(job, out) >= goal,
            "the moment",
            pause=0.002,
            progress=self.logged,
        )
        assert driver.poll() is None, (self.folder / "log").read_text()[-5000:]

    def run(self, job, out, victims):
        driver = self.start(job, out)
        for victim in victims:
            self.await_moment(driver, job, out)
            host = self.random.choice(self.model.hosts[1:])
            if victim == "driver":
                driver.kill()
                driver.wait()
                assert not (out / job / "_manifest.json").exists()
                driver = self.start(job, out)
            elif victim == "host":
                host.crash()
                host.start_ray(cpus=1)
            elif victim == "task":
                kill(wait_for(lambda: self.processes("ray::run_task"), "a task", 10, 0)[:1])
            elif victim == "worker":
                kill(wait_for(lambda host=host: host.processes(WORKER), "a worker", 10, 0))
            else:
                workers = self.processes(WORKER)
                wait_for(lambda: any((out / job).glob("_checkpoints/.draft-*")), "a checkpoint's draft", pause=0)
                kill(workers)
            print(f"{job}: killed the {victim} at {self.progress(job, out)}")
        self.finish(driver)

    def processes(self, title):
        return [process for host in self.model.hosts for process in host.processes(title)]


@pytest.fixture(scope="module")
def drill(tmp_path_factory):
    with Network(3) as network:
        # So that Ray sees a dead host in seconds.
        network.environment |= {"RAY_health_check_period_ms": "1000", "RAY_health_check_failure_threshold": "3"}
        for host in network.hosts:
            host.start_ray(cpus=int(host is not network.head))
        drill = Drill(network, tmp_path_factory.mktemp("drill"))
        drill.run_unbroken()
        yield drill


@pytest.mark.long
@pytest.mark.parametrize("number", range(len(RUNS)))
def test_a_broken_run_ends_as_an_unbroken_one(drill, tmp_path, number):
    for job, victims in RUNS[number].items():
        drill.run(job, tmp_path, victims)
    assert manifest(tmp_path / "partition")["fingerprint"] == manifest(drill.folder / "partition")["fingerprint"]
    assert_same_weights(tmp_path / "train", drill.folder / "train")
    if "driver" not in RUNS[number]["train"]:
        assert manifest(tmp_path / "train")["restarts"] == len(RUNS[number]["train"])
    (ids, vectors), (_, unbroken) = (read_embeddings(folder / "embed") for folder in (tmp_path, drill.folder))
    assert ids == list(range(NODES))
    np.testing.assert_array_equal(vectors, unbroken)


@pytest.mark.long
def test_a_fault_that_would_repeat_is_not_retried(drill, tmp_path):
    (tmp_path / "partition").symlink_to(drill.folder / "partition")
    (drill.folder / "log").write_text("")
    assert drill.start("train", tmp_path, "--learning-rate", 1e30, "--weight-decay", 1e30).wait() == 1
    log = (drill.folder / "log").read_text()
    assert ("no longer finite" in log, log.count("Starting 2 workers")) == (True, 1), log


@pytest.mark.long
def test_min_max_shrinks_after_a_loss_and_grows_at_a_checkpoint(drill, tmp_path):
    (tmp_path / "partition").symlink_to(drill.folder / "partition")
    (log := drill.folder / "log").write_text("")
    flags = "--workers", "1:2", "--store", "partitioned", "--checkpoint-seconds", 10**6, "--epochs", 1000
    driver = drill.start("train", tmp_path, *flags, "--batch-size", 1)

    def await_text(text, count=1):
        wait_for(lambda: log.read_text().count(text) >= count or driver.poll() is not None, text)
        assert driver.poll() is None, log.read_text()[-5000:]

    await_text("Sampler: keyed")
    drill.model.hosts[2].crash()
    await_text("changes from 2 to 1")
    await_text("Sampler: keyed", 2)
    demand = drill.model.head.run("ray", "status", f"--address={drill.model.head.ip}:6379").stdout  # the autoscaler's
    assert re.search(r"'CPU': 1(\.0)?}: 2 from request_resources", demand)
    drill.model.hosts[2].start_ray(cpus=1)
    await_text("changes from 1 to 2")
    await_text("Resuming at", log.read_text().split("from 1 to 2")[0].count("Resuming at") + 1)
    driver.send_signal(signal.SIGINT)
    driver.wait()
    # Only the resize can have made a checkpoint within an epoch.
    assert int(re.findall(r"Resuming at epoch \d+, step (\d+)", log.read_text())[-1]) > 1
    assert log.read_text().count("Resuming from what was saved") == 1


@pytest.mark.long
def test_ctrl_c_leaves_no_process(drill, tmp_path):
    """On the private cluster that --workers starts, in a namespace where nothing else runs."""
    laptop, flags = drill.model.laptop, ["--workers", 2, "--epochs", 1000, "--config", drill.folder / "train.yaml"]
    command = "sagepipe", "train", "--graph", drill.folder / "partition", "--out", tmp_path / "train", *flags
    driver = laptop.start(*command, stderr=subprocess.PIPE)
    drill.await_moment(driver, "train", tmp_path)
    driver.send_signal(signal.SIGINT)
    assert "Traceback" not in driver.communicate(timeout=300)[1]
    wait_for(lambda: not laptop.processes(), "the end of Ray", seconds=10)
    assert not (tmp_path / "train" / "_lock").exists()
