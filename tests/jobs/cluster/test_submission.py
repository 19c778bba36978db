"""What `submit` uploads is enough to run the command somewhere else."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import sagepipe
from jobs.cluster.submission import Submission


@pytest.fixture(autouse=True)
def laptop(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("orders.csv").write_text("src,dst\nann,tea\nbob,tea\nbob,jam\n")


def write_schema(path):
    Path("mine.yaml").write_text(f"edges: {{bought: {{path: '{path}', src-type: user, dst-type: item}}}}")


@pytest.mark.slow
@pytest.mark.parametrize("given", ["--schema mine.yaml", "--config=job.yaml", "--schema={folder}/mine.yaml"])
def test_a_local_schema_travels_with_the_job(tmp_path, given):
    write_schema("orders.csv" if "{folder}" in given else tmp_path / "orders.csv")
    Path("job.yaml").write_text("schema: mine.yaml")
    words = ["partition", *given.format(folder=tmp_path).split(), "--out", f"{tmp_path}/graph", "--json"]
    with Submission.of(words).packed("first", None) as job:
        Path("mine.yaml").unlink()
        ran = subprocess.run(
            [sys.executable, *shlex.split(job["entrypoint"])[1:]],
            cwd=job["runtime_env"]["working_dir"],
            env=os.environ | job["runtime_env"]["env_vars"],
            capture_output=True,
            text=True,
        )
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert json.loads(ran.stdout.splitlines()[-1])["types"] == {"item": 2, "user": 2}


def test_a_table_that_only_this_machine_has_is_refused():
    write_schema("orders.csv")
    with pytest.raises(sagepipe.InputError, match=r"mine\.yaml: the table orders\.csv is a path on this machine"):
        Submission.of(["partition", "--schema", "mine.yaml", "--out", "s3://lake/graph"])


def test_ray_is_shown_no_secret_and_a_new_one_is_the_same_job():
    def submission(table, secret):
        write_schema(f"https://lake/{table}?sig={secret}")
        return Submission.of(["partition", "--schema", "mine.yaml", "--out", f"ftp://me:{secret}@lake/graph"])

    with submission("orders", "SECRET").packed("first", None) as job:
        assert "SECRET" not in json.dumps(job)
        assert "SECRET" in Path(job["runtime_env"]["working_dir"], "command.json").read_text()
    same = submission("orders", "a").fingerprint
    assert submission("orders", "b").fingerprint == same != submission("returns", "a").fingerprint
