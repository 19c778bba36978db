"""`serve --address`, and the application of a RayService, on a real Ray cluster."""

import json
import signal
import subprocess

import numpy as np
import pandas as pd
import pytest
import yaml

import sagepipe
from tests.graphs import ROOT, communities, write_tables
from tests.multi_host.hosts import Network, wait_for

ASK = """
import json, os, sys, requests
headers = {"Authorization": "Bearer " + sys.argv[3]}
answer = requests.post(sys.argv[1] + "/v1/predict", json={"ids": [int(sys.argv[2])]}, headers=headers)
print(json.dumps([answer.status_code, answer.json()]))
"""


@pytest.mark.timeout(0)
def test_replicas_answer_from_the_latest_night(tmp_path, full):
    tables = write_tables(tmp_path, *communities())
    sagepipe.run(**tables, out=tmp_path / "out", parts=2, dim=16, epochs=2, report=False)
    night = {"model": tmp_path / "out/model", "root": tmp_path / "root"}
    sagepipe.nightly(**tables, **night, date="2026-03-01")
    expected = pd.read_parquet(tmp_path / "root/date=2026-03-01").iloc[0]

    with Network(1) as network:
        network.environment["SAGEPIPE_TOKEN"] = "s3cret"
        head = network.head
        head.start_ray(cpus=2)

        def ask(token="s3cret"):
            asked = network.laptop.run("python", "-c", ASK, f"http://{head.ip}:8000", expected["id"], token)
            return json.loads(asked.stdout) if asked.returncode == 0 else [None, None]

        address = f"{head.ip}:6379"  # "auto" looks among all processes, and may find the cluster of another test
        flags = ["--root", night["root"], "--address", address, "--host", "0.0.0.0", "--poll-seconds", 0.2]
        server = head.start("sagepipe", "serve", *flags, "--replicas", 2 if full else 1, stderr=subprocess.PIPE)
        lines = []
        assert any(lines.append(line) or "Serving at" in line for line in server.stderr), "".join(lines)
        status, answer = ask()
        assert status == 200
        np.testing.assert_allclose(answer["rows"][0]["embedding"], expected["embedding"], atol=1e-5)
        assert ask("wrong")[0] == 401
        sagepipe.nightly(**tables, **night, date="2026-03-02")
        wait_for(lambda: ask()[1]["night"] == "2026-03-02", "the next night")
        server.send_signal(signal.SIGTERM)
        _, log = server.communicate()
        assert server.returncode == 0, log
        assert ask() == [None, None]
        if not full:
            return

        service = yaml.safe_load((ROOT / "infra/kuberay/service.yaml").read_text())
        config = service["spec"]["serveConfigV2"].replace("s3://my-bucket/embeddings", str(night["root"]))
        (tmp_path / "config.yaml").write_text(config)
        head.run("serve", "deploy", tmp_path / "config.yaml", "--address", f"http://{head.ip}:8265").check_returncode()
        wait_for(lambda: ask()[0] == 200, "the RayService's application")
        assert ask("wrong")[0] == 401


def test_an_address_where_no_head_runs_is_refused():
    program = "from jobs.cluster.connect import attached; attached('10.77.0.1:6379', False).__enter__()"
    with Network(0) as network:
        refused = network.laptop.run("python", "-c", program)
    assert "Cannot join the Ray cluster at 10.77.0.1:6379: nothing answers" in refused.stderr
