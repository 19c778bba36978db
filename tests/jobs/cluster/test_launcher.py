import functools
import itertools
import os
import pickle
from unittest import mock

import pytest
import torch

import sagepipe
from jobs.cluster.launcher import Launcher
from jobs.cluster.messages import Returned, Started
from jobs.cluster.worker_group import WorkerGroup, plan_worker_group
from jobs.common.flags import parse
from jobs.common.settings import LaunchSettings
from partitioning.io.events import listening
from partitioning.io.progress import Progress
from tests.jobs import on_workers
from tests.jobs.cluster import failures
from tests.multi_host.hosts import wait_for

CPU, GPU = {"CPU": 8}, {"CPU": 16, "GPU": 4}


@pytest.mark.parametrize(
    ("machines", "wanted", "device", "group"),
    [
        ([CPU, CPU], None, "auto", WorkerGroup(2, 8, False)),
        ([CPU, GPU, GPU], None, "auto", WorkerGroup(8, 4, True)),
        ([CPU, GPU], None, "cpu", WorkerGroup(2, 8, False)),
        ([CPU], None, "cuda", WorkerGroup(1, 1, True)),
        ([], (3, 3), "cuda", WorkerGroup(3, 1, True)),
        ([GPU], (2, 8), "auto", WorkerGroup(4, 4, True)),
        ([CPU], (4, 4), "auto", WorkerGroup(4, 2, False)),
    ],
)
def test_the_plan_for_a_cluster(machines, wanted, device, group):
    assert plan_worker_group(machines, wanted, None, device) == group


def test_a_range_of_workers_in_yaml_is_no_number_in_base_60(tmp_path):
    (tmp_path / "c.yaml").write_text("workers: 2:4")
    assert parse(["demo", "--config", str(tmp_path / "c.yaml")]).worker_range() == (2, 4)
    for wrong in ("4:2", "0:2", "two", "2:"):
        with pytest.raises(sagepipe.InputError, match="--workers must be"):
            LaunchSettings(workers=wrong)


@pytest.fixture
def launches(monkeypatch):
    """The launches on a made-up cluster, whose autoscaler brings two GPU machines after the first."""
    from jobs.cluster import remote

    made, polls = [], itertools.count()
    trainer = mock.Mock()
    trainer.fit.remote.side_effect = lambda launch: made.append((launch.workers, launch.threads, launch.gpu))

    def collect():
        if next(polls) <= 5:
            return []
        size = made[-1][0]
        return [
            pickle.dumps(message) for message in [*(Started(rank, size, "host") for rank in range(size)), Returned(0)]
        ]

    trainer.collect.remote.side_effect = collect
    ray = mock.Mock(get=lambda value: value, wait=lambda *_, **__: ([], []))
    ray.remote.return_value.return_value.remote.return_value = trainer
    monkeypatch.setattr(remote, "ray", ray)
    monkeypatch.setattr(remote, "NodeAffinitySchedulingStrategy", mock.Mock())
    monkeypatch.setattr(remote, "_nodes", list)
    monkeypatch.setattr(remote, "machines", lambda: [GPU | {"memory": 1e9}] * 2 if made else [])
    monkeypatch.setattr("jobs.cluster.launcher.already_connected", lambda: True)
    return made


@pytest.mark.parametrize(
    ("workers", "useful", "final"), [(2, 1, (2, 4, True)), (None, None, (8, 4, True)), (None, 3, (3, 4, True))]
)
def test_a_cluster_that_grows_from_zero_is_planned_again(launches, said, workers, useful, final):
    Launcher(LaunchSettings(workers=workers)).run_on_workers(print, "cuda", [], "train", lambda memory: useful)
    assert launches == [(workers or 1, 1, True), final]
    assert said.text.count("takes 3 of the 8 GPUs") == (useful == 3)


def test_gpus_that_ray_counts_and_torch_cannot_use(cluster, monkeypatch, said):
    from jobs.cluster import remote

    if torch.cuda.is_available():
        pytest.skip("torch can use this machine's GPUs")
    nodes = [node | {"Resources": {"CPU": 4, "GPU": 8}} for node in remote._nodes()]
    monkeypatch.setattr(remote, "_nodes", lambda: nodes)
    assert remote.check_gpus("auto", {}) == "cpu"
    assert "Ray counts GPUs on 127.0.0.1, but torch there" in said.text
    with pytest.raises(sagepipe.InputError, match="finds no GPU"):
        remote.check_gpus("cuda", {})


@pytest.mark.parametrize(
    ("function", "warning", "cause"),
    [
        pytest.param(
            on_workers.fail_as_nccl_does,
            "The link is slow. (worker 1 on",
            r"worker 1 on .*NCCL error.*No space in /dev/shm",
            id="error",
        ),
        pytest.param(
            on_workers.abort_as_nccls_watchdog_does,
            "",
            r"worker 1 on .* died.*ncclRemoteError",
            id="abort",
            marks=pytest.mark.long,
        ),
        pytest.param(
            on_workers.be_slow_and_then_hang,
            "The slow part is over.",
            r"made progress for 4 s.*worker 1 on \S+ is in be_slow",
            id="hang",
            marks=pytest.mark.long,
        ),
    ],
)
def test_a_failure_names_its_worker_and_its_cause(cluster, said, function, warning, cause):
    settings = LaunchSettings(workers=2, threads=1, max_restarts=0, stall_seconds=4 if "progress" in cause else 600)
    events = []
    refusal = pytest.raises(sagepipe.SagepipeError, match=f"(?s)--max-restarts.*{cause}")
    with Launcher(settings) as launcher, listening(Progress, events.append), refusal:
        launcher.run_on_workers(functools.partial(failures.after_an_event, function), "cpu", [], "test")
    assert warning in said.text
    assert events == [Progress("connect", 0, 2)]  # the first worker speaks for all
    import ray

    wait_for(lambda: ray.available_resources().get("CPU") == 4, "freeing the CPUs for a restart", 30)


@pytest.mark.long
def test_the_same_workers_run_one_function_after_another_and_make_way_for_tasks(cluster, said):
    with Launcher(LaunchSettings(workers=2, threads=2, wait_seconds=120)) as launcher:
        processes = [launcher.run_on_workers(os.getpid, "cpu", [], "test") for _ in range(2)]
        assert list(launcher.task_runner([])([int])) == [0]  # the workers held all four CPUs
    assert processes[0] == processes[1] != os.getpid()
    assert said.text.count("Starting 2 workers") == 1


def test_a_lacking_dependency_is_named(cluster):
    from jobs.cluster import remote

    with pytest.raises(sagepipe.InputError, match="lacks no_such_module"):
        remote.check_machines(["numpy", "no_such_module"], [], {})
