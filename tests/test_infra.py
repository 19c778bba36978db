"""The manifests against their schemas, and their commands against our parser. Nothing here builds or starts them."""

import gzip
import importlib.metadata
import json
import re
import shlex
from pathlib import Path

import jsonschema
import pytest
import yaml

from jobs.common.flags import parse
from tests.graphs import ROOT

INFRA = ROOT / "infra"


def load(name):
    return yaml.safe_load((INFRA / name).read_text())


def objects(value):
    if isinstance(value, dict):
        yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from objects(item)


@pytest.mark.parametrize(
    ("name", "kind"), [("reddit-job.yaml", "rayjobs"), ("cluster.yaml", "rayclusters"), ("service.yaml", "rayservices")]
)
def test_kuberay_manifests_fit_their_schemas(name, kind):
    path = ROOT.parent / "shared" / "data" / "kuberay" / f"{kind}.json.gz"
    if not path.exists():
        pytest.skip("KubeRay's schemas in ../shared/data/kuberay are absent")
    schema, manifest = json.loads(gzip.decompress(path.read_bytes())), load(f"kuberay/{name}")
    for part in list(objects(schema)):
        if part.get("type") == "object" and "properties" in part:
            part["additionalProperties"] = False  # Kubernetes would drop a misspelt key in silence
    jsonschema.validate(manifest, schema)
    cluster = manifest["spec"].get("rayClusterSpec") or manifest["spec"].get("rayClusterConfig") or manifest["spec"]
    assert (cluster["authOptions"]["mode"], cluster["rayVersion"]) == ("token", importlib.metadata.version("ray"))


def test_the_launcher_file_fits_rays_schema():
    schema = Path(importlib.metadata.distribution("ray").locate_file("ray/autoscaler/ray-schema.json"))
    jsonschema.validate(cluster := load("ray-cluster.yaml"), json.loads(schema.read_text()))
    assert all(machine["node_config"]["ImageId"] for machine in cluster["available_node_types"].values())
    (login,) = cluster["initialization_commands"]
    assert login.endswith(cluster["docker"]["image"].partition("/")[0])


def test_every_command_parses_and_no_pod_is_root():
    parts = [part for path in sorted(INFRA.glob("kuberay/*.yaml")) for part in objects(load(path))]
    commands = [shlex.split(part["entrypoint"]) for part in parts if "entrypoint" in part]
    commands += [part["command"] + part.get("args", []) for part in parts if "command" in part]
    requests = [parse([word.replace("/opt/sagepipe", str(ROOT)) for word in words[1:]]) for words in commands]
    requests.append(parse(requests[1].command))
    names = ["RunRequest", "SubmitRequest", "DatasetRequest", "NightlyRequest"]
    assert [type(request).__name__ for request in requests] == names
    assert all(part["securityContext"]["runAsNonRoot"] for part in parts if "containers" in part)
    cron = load("kuberay/nightly.yaml")["spec"]
    assert cron["concurrencyPolicy"] == "Forbid"
    # The job outlives Kubernetes' retries, and is gone before the next night starts.
    retries_end, job_ends = cron["jobTemplate"]["spec"]["activeDeadlineSeconds"], requests[1].deadline_seconds
    assert retries_end < job_ends < 24 * 3600 - cron["startingDeadlineSeconds"]


def test_the_images_copy_what_exists_and_end_as_a_user():
    text = (INFRA / "Dockerfile").read_text()
    assert all((ROOT / name).exists() for line in re.findall(r"^COPY (.*) \S+$", text, re.M) for name in line.split())
    cpu, cuda = text.split("\nFROM ")[2:]
    assert all("USER 1000\nENV HOME=/home/ray\n" in stage for stage in (cpu, cuda))
    assert "LD_LIBRARY_PATH=/usr/local/nvidia/lib64" in cuda
