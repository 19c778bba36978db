"""Values past any sense are refused with status 2, and those just inside a bound work."""

import dataclasses
import resource

import pytest

import sagepipe
from jobs.commands.run import RunRequest
from jobs.common.flags import parse
from partitioning.io.settings import alternatives, flag
from tests.graphs import communities, write_tables

NUMBERS = [field for field in dataclasses.fields(RunRequest) if field.metadata["low"] is not None]
UNBOUNDED = [field for field in NUMBERS if field.metadata["high"] is None]
WHOLE = [field.name for field in UNBOUNDED if int in alternatives(field.type)]
LARGEST = {field.name: 2**63 - 1 if field.name in WHOLE else 1e290 for field in UNBOUNDED}


def parsed(name, value):
    return getattr(parse(["run", "--edges", "edges", "--out", "out", flag(name), str(value)]), name)


@pytest.mark.parametrize("value", [10**300, 10**400, "nan", -1], ids=["1e300", "1e400", "nan", "negative"])
def test_no_setting_takes_a_senseless_number(value):
    for field in NUMBERS:
        with pytest.raises(sagepipe.InputError, match=f"^{flag(field.name)} must be a"):
            parsed(field.name, value)


@pytest.mark.parametrize("name", LARGEST)
def test_a_setting_without_a_bound_of_its_own_has_one_of_its_type(name):
    assert parsed(name, LARGEST[name]) == LARGEST[name]
    too_large, kind = (2**63, "whole number") if name in WHOLE else (1e291, "number")
    with pytest.raises(sagepipe.InputError, match=f"^{flag(name)} must be a {kind} from "):
        parsed(name, too_large)


@pytest.mark.parametrize("left_out", ["batch_size", "batch_size_per_worker"])  # they exclude each other
def test_a_run_works_with_all_of_those_at_their_largest(tables, left_out):
    settings = {name: value for name, value in LARGEST.items() if name != left_out} | {"epochs": 1}
    result = sagepipe.run(nodes="nodes", edges="edges", out="out", dim=4, parts=1, no_report=True, **settings)
    assert (result["train"]["steps_per_epoch"], result["embed"]["nodes"]) == (1, 600)


def test_more_threads_than_a_machine_can_use(command, tables, monkeypatch):
    monkeypatch.setattr("jobs.cluster.launcher.cores", lambda: 2)
    assert "--threads must be at most 64" in command("run", *tables, "--out", "out", "--threads", 1000).stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--dim", "16384", "--fanouts", "2,2,2"], "this machine allows 5.0 GB. Lower --dim"),
        (
            ["--objective", "unsupervised", "--walk-loss", "paper", "--negatives", "100000", "--dim", "2048"],
            "this machine allows 5.0 GB. Lower --fanouts",
        ),
    ],
    ids=["the model", "a batch"],
)
def test_more_than_a_cap_on_memory_allows(command, tables, monkeypatch, flags, message):
    limits = {resource.RLIMIT_AS: (5 * 10**9, 5 * 10**9)}  # as after `ulimit -v`
    real_limit = resource.getrlimit
    monkeypatch.setattr(resource, "getrlimit", lambda kind: limits.get(kind) or real_limit(kind))
    result = command("run", *tables, "--out", "out", "--device", "cpu", "--threads", 1, *flags)
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr


def test_an_id_cannot_give_orders_to_the_terminal(command, tmp_path):
    nodes, edges = communities(nodes=30, edges=0)
    ids = ["plain", *(f"\x1b]0;title\x07\r\n{number}" for number in range(29))]
    tables = write_tables(tmp_path, nodes | {"id": ids}, edges)
    sagepipe.run(**tables, out=tmp_path / "out", dim=4, epochs=1, no_report=True)
    lines = command("similar", "--embeddings", tmp_path / "out/embeddings", "plain").stdout.splitlines()
    assert len(lines) == 10
    assert all(line.isprintable() and r"\x1b]0;title\x07\r\n" in line for line in lines)
