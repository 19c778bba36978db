import subprocess

import pytest
from click.testing import CliRunner

from jobs.cli.main import parser
from tests.graphs import communities, write_tables


@pytest.fixture
def command():
    """The command line in this process, which saves importing torch each time. An uncaught error fails the test."""

    def call(*args):
        result = CliRunner().invoke(parser(), [*map(str, args)], catch_exceptions=False)
        return subprocess.CompletedProcess(args, result.exit_code, result.stdout, result.stderr)

    return call


@pytest.fixture
def tables(tmp_path, monkeypatch):
    """The flags for a small graph, whose folder is the working directory."""
    write_tables(tmp_path, *communities(), shards=2)
    monkeypatch.chdir(tmp_path)
    return ["--nodes", "nodes", "--edges", "edges"]
