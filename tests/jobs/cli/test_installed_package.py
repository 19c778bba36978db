"""The command as a user gets it: installed outside the checkout, and run beside modules that have our names."""

import json
import os
import shutil
import site
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.graphs import ROOT, read_embeddings

SOURCES = ["pyproject.toml", "README.md", "sagepipe.py", "sagepipe-stubs", "jobs", "partitioning", "pipeline"]


def call(*args, cwd=None):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("GIT_", "PYTHONPATH"))}
    result = subprocess.run([*map(str, args)], cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install(folder, source):
    """A new environment with our dependencies on its path, which does not bring along an editable install."""
    copy, home = folder / "source", folder / "venv"
    copy.mkdir()
    for name in SOURCES:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, copy / name)
    venv.create(home, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    pip = [home / "bin/python", "-m", "pip", "--disable-pip-version-check"]
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir"]
    if source == "wheel":
        call(*pip, "wheel", *offline, "--wheel-dir", folder, copy)
        (target,) = folder.glob("*.whl")
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
        for step in ("init", "add .", "commit -m source"):
            call(*git, *step.split(), cwd=copy)
        target = f"git+{copy.as_uri()}"
    call(*pip, "install", *offline, "--ignore-installed", target)
    shutil.rmtree(copy)
    return home / "bin", packages


@pytest.mark.slow
@pytest.mark.parametrize(("source", "workers"), [("wheel", 2), pytest.param("git", 1, marks=pytest.mark.long)])
def test_an_installed_copy_runs_beside_the_users_own_modules(tmp_path_factory, tables, source, workers):
    scripts, packages = install(tmp_path_factory.mktemp("install"), source)
    Path("jobs").mkdir()
    for name in ("pipeline.py", "partitioning.py", "jobs/__init__.py"):
        Path(name).write_text("raise RuntimeError('the module of the user was imported')")
    assert call(scripts / "python", "-c", "import sagepipe; print(sagepipe.__file__)").startswith(str(packages))
    assert "def train(" in (packages / "sagepipe-stubs" / "__init__.pyi").read_text()
    flags = [
        "--out",
        "out",
        "--epochs",
        1,
        "--dim",
        8,
        "--sampler",
        "keyed",
        "--device",
        "cpu",
        "--no-report",
        "--json",
    ]
    result = call(scripts / "sagepipe", "run", *tables, *flags, "--workers", workers)
    assert json.loads(result)["train"]["workers"] == workers
    assert read_embeddings("out/embeddings")[0] == list(range(600))
