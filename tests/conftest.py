"""What all tests share: a cache of their own, and one Ray cluster for those that ask for it."""

import dataclasses
import gc
import logging
import signal
from pathlib import Path

import matplotlib
import pytest
import torch
from matplotlib.figure import Figure

from jobs.cluster.connect import already_connected, private_cluster
from partitioning.construct.plan import BuildPlan
from partitioning.io import PartitionSettings
from tests.s3 import S3Server

pytest.register_assert_rewrite("tests.doc_claims", "tests.partitioning.construct.brute_force")
collect_ignore = [] if torch.cuda.is_available() else ["gpu"]  # `make test-gpu` runs those on a stand-in
REPORT_TESTS = Path(__file__).parent / "jobs" / "report"


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="the long tests too, and the long form of others")


def pytest_configure():
    # A shell's background job ignores SIGINT, and so would the commands that the tests send it to.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    gc.set_threshold(100_000)  # as the command does


def pytest_collection_finish():
    """The libraries have a million objects, and every full collection would walk them for a third of a second."""
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Figures are built everywhere, but rendered only for the reports' own tests: that is half of a small night."""
    with pytest.MonkeyPatch.context() as patch:
        if not item.path.is_relative_to(REPORT_TESTS) and not item.config.getoption("--full"):
            patch.setattr(Figure, "savefig", lambda _figure, file, **_: file.write("<svg></svg>"))
        return (yield)


@pytest.fixture(scope="session")
def full(request):
    return request.config.getoption("--full")


def pytest_runtest_setup(item):
    if item.get_closest_marker("long") and not item.config.getoption("--full"):
        pytest.skip("it runs with --full")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Jobs use Ray whenever it is connected, so the tests that start it come last."""
    items.sort(key=lambda item: "cluster" in item.fixturenames)


def pytest_runtest_call(item):
    if already_connected() and "cluster" not in item.fixturenames:
        pytest.fail("This test would run on Ray. Name the `cluster` fixture as an argument in the tests that need it.")


@pytest.fixture(scope="session", autouse=True)
def own_environment(tmp_path_factory):
    """Keeps the tests away from the user's cache and cluster."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("MPLCONFIGDIR", matplotlib.get_cachedir())  # or each new cache would mean a search for fonts
        patch.setenv("RAY_worker_niceness", "0")
        patch.delenv("RAY_ADDRESS", raising=False)
        yield


@pytest.fixture(scope="module", autouse=True)
def own_cache(own_environment, tmp_path_factory):
    """Every job measures the whole cache, so one for all tests would make each test slower than the last."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def two_parts():
    """Graphs and nights get two parts in place of the default eight. A small job's time goes by its number of files."""
    plan_of = BuildPlan.of

    def with_two_parts(inputs, settings, *rest, **named):
        if settings.parts == PartitionSettings().parts:
            settings = dataclasses.replace(settings, parts=2)
        return plan_of(inputs, settings, *rest, **named)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(BuildPlan, "of", with_two_parts)
        yield


@pytest.fixture(scope="session")
def cluster(own_environment):
    """A private cluster of four logical CPUs. While it lives, every job in this process runs on it."""
    with private_cluster(4, verbose=False) as environment, pytest.MonkeyPatch.context() as patch:
        from jobs.cluster import remote

        # A job sets its workers' variables only on a cluster that it started itself.
        call = remote.pickled
        patch.setattr(remote, "pickled", lambda *given: dataclasses.replace(call(*given), environment=environment))
        yield


@pytest.fixture
def said(caplog, monkeypatch):
    """`said.text` is what the jobs have logged."""
    log = logging.getLogger("sagepipe")
    monkeypatch.setattr(log, "propagate", False)
    log.addHandler(caplog.handler)
    with caplog.at_level(logging.INFO, log.name):
        yield caplog
    log.removeHandler(caplog.handler)


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as server, pytest.MonkeyPatch.context() as patch:
        for name, value in server.environment.items():
            patch.setenv(name, value)
        yield server


@pytest.fixture
def s3(s3_server, tmp_path):
    """The URL of an empty folder on that server."""
    return f"s3://lake/{tmp_path.name}"
