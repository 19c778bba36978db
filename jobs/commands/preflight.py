"""The refusals before training that a plan cannot make, because they need the output, torch or this machine."""

from dataclasses import replace
from typing import TYPE_CHECKING

from jobs.cluster.launcher import Launcher
from partitioning.formats.layout import CHECKPOINTS
from partitioning.formats.manifest import is_finished
from partitioning.io import Folder, InputError, Location
from pipeline.config.registry import AGGREGATORS, resolve
from pipeline.config.settings import TrainSettings

if TYPE_CHECKING:
    from pipeline.config.plan import RunPlan
    from pipeline.config.resources import Hardware


def check_outputs(out: Folder, init_from: Location | None, minutes: float | None) -> None:
    """Refuses a model's folder that the flags do not fit. Only a worker can tell whose a checkpoint is."""
    if init_from is not None and Folder(init_from).url == out.url:
        raise InputError(f"--init-from and --out are both {out}. Give the new model a folder of its own.")
    if minutes == 0 and not is_finished(out) and not (out / CHECKPOINTS).files():
        raise InputError(
            f"--minutes 0 finishes a run that was cut off, and {out} has no checkpoint. Give the --out of that run, "
            "or more minutes."
        )


def check_layer_and_sampler(plan: "RunPlan", launcher: Launcher) -> None:
    """Refuses a layer or a sampler that could not run. With the default ones it does nothing, and imports no torch.

    The code of --layer, and DGL, need not be installed on a cluster's driver. There the workers check them.
    """
    from pipeline.config.refusals import check_sampler, has_edge_weights, samples_in_time

    settings = plan.settings
    has_targets = plan.targets is not None
    needs_more_of_a_layer = samples_in_time(plan.graph, has_targets) or has_edge_weights(plan.graph)
    if settings.layer and not launcher.on_cluster:
        launcher.wait_for_imports()
        from pipeline.runtime.device import choose_device
        from pipeline.training.refusals import check_layer

        check_layer(plan.graph, settings, has_targets, choose_device(plan.request.device), plan.request.memory_gb)
    elif settings.aggregator != TrainSettings.aggregator and needs_more_of_a_layer:
        launcher.wait_for_imports()
        from pipeline.training.refusals import check_layer_fits

        check_layer_fits(resolve(AGGREGATORS, settings.aggregator), plan.graph, settings, has_targets)
    if settings.sampler == "dgl" and not launcher.on_cluster:
        launcher.wait_for_imports()
        check_sampler("dgl", _dgl_obstacle("cpu"))  # if it cannot sample on a GPU, it samples on the host


def check_on_hardware(plan: "RunPlan", launcher: Launcher) -> "Hardware":
    """For a dry run: returns where the job would run, and refuses a model that a worker here would refuse."""
    hardware = launcher.hardware(plan.request)
    check_layer_and_sampler(plan, launcher)
    if hardware.on_cluster or not hardware.device:
        return hardware
    import torch

    from pipeline.config.resources import input_width
    from pipeline.training.refusals import check_model_size

    in_feats = max(input_width(plan.graph, plan.settings), min(plan.id_dims.values()))
    check_model_size(plan.graph, plan.settings, in_feats, torch.device(hardware.device), plan.request.memory_gb)
    return replace(hardware, dgl_obstacle=_dgl_obstacle(hardware.device))


def _dgl_obstacle(device: str) -> str | None:
    import torch

    from pipeline.sampling.samplers import dgl_obstacle

    return dgl_obstacle(torch.device(device))
