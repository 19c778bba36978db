import datetime

import pytest

import sagepipe
from jobs.cluster.gang import Gang, plan_gang
from jobs.cluster.launcher import Launcher
from jobs.job import read_config
from jobs.settings import LaunchSettings
from tests.jobs import on_workers

CPU, GPU = {"CPU": 8}, {"CPU": 16, "GPU": 4}


@pytest.mark.parametrize(
    ("machines", "wanted", "device", "gang"),
    [
        ([CPU, CPU], None, "auto", Gang(2, 8, False)),
        ([CPU, GPU, GPU], None, "auto", Gang(8, 4, True)),
        ([CPU, GPU], None, "cpu", Gang(2, 8, False)),
        ([CPU], None, "cuda", Gang(1, 1, True)),
        ([], (3, 3), "cuda", Gang(3, 1, True)),
        ([GPU], (2, 8), "auto", Gang(4, 4, True)),
        ([CPU], (4, 4), "auto", Gang(4, 2, False)),
    ],
)
def test_the_plan_for_a_cluster(machines, wanted, device, gang):
    assert plan_gang(machines, wanted, None, device) == gang


def test_a_range_of_workers_in_yaml_is_no_number_in_base_60(tmp_path):
    (tmp_path / "c.yaml").write_text("workers: 2:4")
    assert LaunchSettings(**read_config(tmp_path / "c.yaml")).worker_range() == (2, 4)
    for wrong in ("4:2", "0:2", "two", "2:"):
        with pytest.raises(sagepipe.InputError, match="--workers must be"):
            LaunchSettings(workers=wrong)


def test_a_slow_worker_has_hours(cluster):
    with Launcher(LaunchSettings(workers=2, threads=1)) as launcher:
        assert launcher.gang(on_workers.wait_for_a_slow_one, "cpu", []) >= datetime.timedelta(hours=12)


def test_restarts_end_and_a_lacking_dependency_is_named(cluster):
    from jobs.cluster import remote

    with (
        Launcher(LaunchSettings(workers=1, max_restarts=0)) as launcher,
        pytest.raises(sagepipe.SagepipeError, match="--max-restarts"),
    ):
        launcher.gang(on_workers.die, "cpu", [])
    with pytest.raises(sagepipe.InputError, match="lacks no_such_module"):
        remote.check_machines(["numpy", "no_such_module"], [], {})
