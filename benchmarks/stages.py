"""Where the time of a whole `sagepipe run` goes, stage by stage."""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.measure import ROOT


def run_stages(tables: Path, *flags: object) -> dict[str, float]:
    """Runs the command on a folder of tables, with a cold cache in that folder, and returns `stage_seconds` of it."""
    paths = "--nodes", tables / "nodes", "--edges", tables / "edges", "--out", tables / "out"
    command = [sys.executable, "-m", "sagepipe", "run", *paths, "--cache-dir", tables / "cache", *flags, "--json"]
    started = time.perf_counter()
    child = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=ROOT)
    if child.returncode:
        raise RuntimeError(f"`sagepipe run` exited with {child.returncode}:\n{child.stderr[-4000:]}")
    return stage_seconds(json.loads(child.stdout), time.perf_counter() - started)


def stage_seconds(result: dict[str, Any], seconds: float) -> dict[str, float]:
    """Splits the `seconds` of a `run` into its stages. Baselines may overlap `embed`, and so count only as a part."""
    train = result["train"]
    of_training = dict(train["stage_seconds"])
    steps = sum(train["epoch_seconds"])
    stages = {"partition": result["partition"]["seconds"], "train": train["seconds"]}
    stages["train: loading"] = of_training.pop("loading")
    stages["train: steps"] = steps
    stages["train: validation and checkpoints"] = of_training.pop("epochs and validation") - steps
    stages |= {f"train: {name}": value for name, value in of_training.items()}
    stages["embed"] = result["embed"]["seconds"]
    stages["starting and ending Python"] = seconds - sum(stages[name] for name in ("partition", "train", "embed"))
    return stages | {"all": seconds}
