"""Values past any sense are refused with status 2, and those just inside a bound work."""

import dataclasses
import resource
import subprocess
import sys
from pathlib import Path

import pytest

import sagepipe
from jobs.commands.run import RunRequest
from partitioning.io.settings import flag
from tests.graphs import communities, write_tables

NUMBERS = [field for field in dataclasses.fields(RunRequest) if field.metadata["low"] is not None]
UNBOUNDED = [field.name for field in NUMBERS if field.metadata["high"] is None and field.name != "epochs"]


@pytest.mark.parametrize("value", [10**300, 10**400, "nan"], ids=["1e300", "1e400", "nan"])
def test_no_setting_takes_a_huge_number(command, tables, value):
    for field in NUMBERS:
        result = command("run", *tables, "--out", "out", flag(field.name), value)
        assert (result.returncode, f"{flag(field.name)} must be" in result.stderr) == (2, True), field.name


@pytest.mark.parametrize("name", UNBOUNDED)
def test_the_largest_number_that_a_setting_takes_gives_no_traceback(command, tables, name):
    line = "run", *tables, "--out", "out", "--epochs", 1, "--dim", 4, "--parts", 1, "--no-report"
    assert command(*line, flag(name), 2**63 - 1).returncode == 0
    past_64_bits = command(*line, flag(name), 10**20, "--overwrite")
    assert past_64_bits.returncode == 0 or f"{flag(name)} must be a whole number" in past_64_bits.stderr


@pytest.mark.parametrize(
    "text", ["[" * 5000 + "]" * 5000, "dim: " + "{a: " * 5000 + "}" * 5000, "fanouts: [[1]]"], ids=len
)
def test_deep_yaml(command, tables, text):
    Path("c.yaml").write_text(text)
    result = command("run", *tables, "--out", "out", "--config", "c.yaml")
    assert (result.returncode, "nested too deeply" in result.stderr) == (2, True)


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
def test_more_than_a_cap_on_memory_allows(tables, flags, message):
    result = subprocess.run(
        [sys.executable, "-m", "sagepipe", "run", *tables, "--out", "out", "--device", "cpu", "--threads", "1", *flags],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (5 * 10**9,) * 2),
        capture_output=True,
        text=True,
    )
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr


def test_an_id_cannot_give_orders_to_the_terminal(command, tmp_path):
    nodes, edges = communities(nodes=30, edges=0)
    ids = ["plain", *(f"\x1b]0;title\x07\r\n{number}" for number in range(29))]
    tables = write_tables(tmp_path, nodes | {"id": ids}, edges)
    sagepipe.run(**tables, out=tmp_path / "out", dim=4, epochs=1, no_report=True)
    lines = command("similar", "--embeddings", tmp_path / "out/embeddings", "plain").stdout.splitlines()
    assert len(lines) == 10
    assert all(line.isprintable() and r"\x1b]0;title\x07\r\n" in line for line in lines)
