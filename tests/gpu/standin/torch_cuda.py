"""`torch.cuda` and NCCL, as far as sagepipe and Ray use them."""

import functools
import os
import types

import torch
import torch.distributed as dist

from tests.gpu.standin import LIBRARY

torch.ops.load_library(os.environ[LIBRARY])

from tests.gpu.standin import operators, streams  # noqa: E402
from tests.gpu.standin.streams import Fault, index_of, native  # noqa: E402

GPUS, MEMORY = 2, 16 * 10**9
CAPABILITY = "STANDIN_CAPABILITY"  # a variable, for a test to set in another process


@functools.cache
def device_count():
    """CUDA reads the variable when it is first asked anything, and never again."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return GPUS if visible is None else len([name for name in visible.split(",") if name])


def _lazy_init():
    if not device_count():
        raise Fault("No CUDA GPUs are available")


def set_device(device):
    if (index := index_of(device)) >= device_count():
        raise Fault("CUDA error: invalid device ordinal")
    native.set_device(index)
    native.make_context(index)


def _exchange_device(index):
    before = native.device()
    native.set_device(index_of(index))
    return before


def set_stream(stream):
    if stream.device.index != native.device():
        set_device(stream.device)
    native.set_stream(stream.device.index, stream.stream_id)


def _properties(device=None):
    major, minor = map(int, os.environ.get(CAPABILITY, "9.0").split("."))
    return types.SimpleNamespace(name="Stand-in GPU", total_memory=MEMORY, major=major, minor=minor)


def _install_nccl():
    """A group of NCCL's is gloo's underneath, but takes only tensors on a device."""
    init, new, get_backend, nccl, groups = dist.init_process_group, dist.new_group, dist.get_backend, [], [None]

    def new_group(**options):
        group = new(**options)
        groups.extend([] if "backend" in options else [group])
        return group

    def init_process_group(backend, **options):
        nccl[:] = [backend] * (backend == "nccl")
        init("gloo", **options)

    def collective(function, *args, group=None):
        on_device = [tensor.is_cuda for tensor in operators.tensors(args)]
        if not nccl or group not in groups:
            assert not any(on_device), "The stand-in's gloo takes no tensors on a device."
            return function(*args, group=group)
        if not all(on_device):
            raise Fault("No backend type associated with device type cpu")
        if nccl[-1] != (index := args[0].device.index):  # the first collective on this GPU; all are on one machine
            dist.all_gather_object(everyones := [None] * dist.get_world_size(), index, dist.new_group(backend="gloo"))
            if len(set(everyones)) < len(everyones):
                raise Fault(f"NCCL error: Duplicate GPU detected: the ranks are on {everyones}")
            nccl.append(index)
        return operators.launch(function.__name__, functools.partial(function, group=group), args, written=args[:1])

    dist.init_process_group, dist.new_group = init_process_group, new_group
    dist.get_backend = lambda group=None: "nccl" if nccl and group is None else get_backend(group)
    for name in ("all_reduce", "broadcast", "all_to_all_single"):
        setattr(dist, name, functools.partial(collective, getattr(dist, name)))


def install(_torch):
    operators.register()
    _install_nccl()
    ours = [device_count, _lazy_init, set_device, _exchange_device, set_stream]
    ours += [
        streams.Stream,
        streams.Event,
        streams.CUDAGraph,
        streams.graph,
        streams.current_stream,
        streams.synchronize,
    ]
    vars(torch.cuda).update(
        {each.__name__: each for each in ours},
        is_available=lambda: device_count() > 0,
        current_device=lambda: native.device(),
        _maybe_exchange_device=_exchange_device,
        get_device_properties=_properties,
        get_arch_list=lambda: ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"],
        is_bf16_supported=lambda *_, **__: True,
        is_current_stream_capturing=lambda: streams.current_stream().capture is not None,
        graph_pool_handle=object,
        memory_allocated=lambda device=None: streams.Ledger.allocated,
        mem_get_info=lambda device=None: (MEMORY - streams.Ledger.allocated, MEMORY),
        set_sync_debug_mode=lambda mode: streams.sync_debug_mode.__setitem__(0, mode),
        # Random operators draw from the CPU's generator.
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: None,
        set_rng_state=lambda state, device=None: None,
    )
    torch._C._cuda_getDevice = lambda: native.device()
    torch._C._cuda_hasPrimaryContext = lambda index: native.has_context(index)
