"""`sagepipe doctor`: shows what this machine can do, and how to mend what it cannot."""

import importlib.metadata
import platform
import shutil
from pathlib import Path

from jobs.common import JobSettings, Result, job
from partitioning.io.machine import cores, machine_memory
from pipeline.config.settings import WorkerSettings

_PACKAGES = {
    "torch": "nothing can train or embed: pip install torch",
    "dgl": "the keyed sampler runs in its place: pip install dgl",
    "ray": "only one worker can run: pip install 'ray[default,train]'",
    "numba": "CPUs run several times slower: pip install numba",
    "pyarrow": "no table can be read: pip install pyarrow",
    "fsspec": "no path can be opened: pip install fsspec",
    "safetensors": "no model can be saved or loaded: pip install safetensors",
}


class DoctorRequest(JobSettings, WorkerSettings):
    pass


@job(DoctorRequest)
def doctor(request: DoctorRequest) -> Result:
    """Check the installation: show versions, devices and the sampler, and how to install what is missing.

    Examples:
      sagepipe doctor
      sagepipe doctor --device cuda --json
    """
    versions = {"python": platform.python_version(), **{name: _version(name) for name in ("sagepipe", *_PACKAGES)}}
    fixes = [f"{name} is missing, so {fix}" for name, fix in _PACKAGES.items() if not versions[name]]
    result: Result = {"path": str(Path(__file__).parents[2]), "versions": versions, "cores": cores()}
    if versions["torch"] and versions["pyarrow"]:
        result |= _devices(request, fixes)
    return result | {"fixes": fixes}


def _version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def _devices(request: DoctorRequest, fixes: list[str]) -> Result:
    import torch

    from pipeline.runtime.device import gpu_obstacle
    from pipeline.sampling.samplers import choose_sampler
    from pipeline.stores import Cache

    gpus = [torch.cuda.get_device_properties(number) for number in range(torch.cuda.device_count())]
    obstacle = gpu_obstacle()
    if obstacle and (gpus or request.device == "cuda" or shutil.which("nvidia-smi")):
        fixes.append(f"this torch {obstacle}")
    device = torch.device("cpu" if obstacle or request.device == "cpu" else "cuda")
    sampler = choose_sampler("auto", device)
    cache = Cache(request).folder
    return {
        "memory_gb": round(machine_memory() / 1e9, 1),
        "gpus": [f"{gpu.name}, {gpu.total_memory / 1e9:.0f} GB" for gpu in gpus],
        "device": device.type,
        "sampler": sampler.name,
        "sampler_reason": sampler.reason,
        "cache": {"path": str(cache), "free_gb": round(shutil.disk_usage(cache).free / 1e9, 1)},
    }
