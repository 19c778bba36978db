"""python -m tests.lowest FOLDER

Installs into FOLDER the lowest version of each library that pyproject.toml declares, and runs a short job on them.
Python and torch come from conda-forge, since PyPI's torch brings gigabytes of CUDA.
"""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from tests.graphs import ROOT

PYTHON = "3.11.2"  # Debian 12's
TESTS = [
    "tests/test_released.py",
    "tests/partitioning/tables/test_text.py",
    "tests/partitioning/datasets/test_convert.py",
    "tests/jobs/output/test_damage.py",
]


def lowest_versions():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return dict(re.match(r"(.+?)>=([0-9.]+)", requirement).groups() for requirement in project["dependencies"])


def main(folder):
    if not shutil.which("micromamba"):
        print("Skipped: the lowest versions need micromamba.")
        return 0
    versions, python, stamp = lowest_versions(), folder / "bin" / "python", folder / "versions"
    if not stamp.exists() or stamp.read_text() != str(versions):
        shutil.rmtree(folder, ignore_errors=True)
        packages = f"python={PYTHON}", f"pytorch-cpu={versions['torch']}", "nomkl", "pip"
        subprocess.run(["micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", *packages], check=True)
        pins = [f"{name}=={version}" for name, version in versions.items() if name != "torch"]
        subprocess.run(
            [python, "-m", "pip", "install", "-q", "--no-compile", *pins, "pytest", "pytest-timeout"], check=True
        )
        stamp.write_text(str(versions))
    environment = os.environ | {"PYTHONPATH": str(ROOT), "NUMBA_CACHE_DIR": str(folder / "numba")}
    commands = [["sagepipe", "demo", "--out", folder / "demo", "--overwrite"], ["pytest", "-q", *TESTS]]
    return max(subprocess.run([python, "-m", *words], cwd=ROOT, env=environment).returncode for words in commands)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).absolute()))
