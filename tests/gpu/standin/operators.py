"""Every operator that has a CPU kernel gets a CUDA one, which checks CUDA's rules and runs it on the same memory."""

import functools

import torch
from torch import Tensor

from tests.gpu.standin.streams import Fault, Ledger, current_stream, host_waits, index_of, native

aten = torch.ops.aten
to_host, _to_device = native.to_host.default, native.to_device.default
_library = torch.library.Library("aten", "IMPL")
_WAITS = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_ALSO_WAIT = {"_unique", "_unique2", "unique_dim", "unique_consecutive", "masked_select", "bincount"}
_INDEXING = {"index", "_index_put_impl_"}
_PRODUCTS = {"mm", "addmm", "bmm"}


def each(function, value):
    """`value`, with `function` applied to the tensors inside its lists, tuples and dicts."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        rebuild = getattr(value, "_make", list if isinstance(value, list) else tuple)  # a named tuple stays one
        return rebuild(each(function, item) for item in value)
    return {name: each(function, item) for name, item in value.items()} if isinstance(value, dict) else value


def tensors(value):
    each((found := []).append, value)
    return found


def ledger(tensor):
    return tensor.untyped_storage().ledger


def adopt(host, index):
    """A tensor on a device, with the memory of `host`."""
    native.make_context(index)
    tensor = _to_device(host, index)
    storage = tensor.untyped_storage()
    storage.ledger = Ledger(storage, current_stream(index))
    return tensor


def launch(name, function, args, kwargs=None, written=()):
    """Runs `function` on the host's view of its arguments, as one kernel on the current stream of their device."""
    given = tensors((args, kwargs))
    # A CPU tensor with no dimensions is passed by value, as a number is.
    devices = {t.device for t in given if t.is_cuda or t.dim() or any(t is other for other in written)}
    if len(devices) > 1:
        raise Fault(f"{name}: Expected all tensors to be on the same device, but found {sorted(map(str, devices))}")
    index, hosts = devices.pop().index, {id(t): to_host(t) if t.is_cuda else t.clone() for t in given}
    host_args, host_kwargs = each(lambda t: hosts[id(t)], (args, kwargs or {}))
    stream, reads = current_stream(index), [ledger(t) for t in given if t.is_cuda]
    originals, fresh = {id(hosts[id(t)]): t for t in given}, []

    known = set(originals)  # a graph must not keep the tensors themselves alive

    def again():
        new = [t for t in tensors(function(*host_args, **host_kwargs)) if id(t) not in known]
        for place, values in zip(fresh, new, strict=True):
            place.copy_(values)

    def returned(host):
        if id(host) in originals:
            return originals[id(host)]
        fresh.append(host)
        return adopt(host, index)

    if stream.capture:
        stream.capture.add(name, again, reads)
        stream.capture.note({ledger(t): hosts[id(t)] for t in written})
    result = each(returned, function(*host_args, **host_kwargs))
    for tensor in written:
        if hosts[id(tensor)].shape != tensor.shape:  # an `out` that the kernel resized
            native.rebind(tensor, adopt(hosts[id(tensor)], index))
    writes = {ledger(t): to_host(t) for t in [*written, *tensors(result)]}
    if stream.capture:
        stream.capture.note(writes)
    else:
        stream.use(name, reads, writes)
    return result


def _wait(tensor, why):
    host_waits(current_stream(tensor.device).clock, why)


def _kernel(op):
    name, arguments = op._schema.name.removeprefix("aten::"), op._schema.arguments
    mutated = [(at, arg.name) for at, arg in enumerate(arguments) if arg.alias_info and arg.alias_info.is_write]
    takes_tensor = {at for at, arg in enumerate(arguments) if str(arg.type) == "Tensor"}
    waits = name in _ALSO_WAIT or (bool(_WAITS & set(op.tags)) and name not in _INDEXING)
    function = functools.partial(_widened, op) if name in _PRODUCTS and not mutated else op

    def kernel(*args, **kwargs):
        why = waits and not kwargs.get("output_size")
        if name in _INDEXING and args[0].is_cuda:
            args = args[0], [None if t is None else t.to(args[0].device) for t in args[1]], *args[2:]
            why = any(t.dtype == torch.bool for t in tensors(args[1]))
        on_device = next(t for t in tensors((args, kwargs)) if t.is_cuda)
        if why and current_stream(on_device.device).capture:
            _wait(on_device, name)
        written = tensors([args[at] if at < len(args) else kwargs.get(key) for at, key in mutated])
        # Where torch has wrapped a number in a tensor, we get the number, which only another overload takes.
        has_number = any(isinstance(value, int | float) for at, value in enumerate(args) if at in takes_tensor)
        result = launch(name, op.overloadpacket if has_number else function, args, kwargs, written)
        if why:
            _wait(on_device, name)
        return result

    return kernel


def _widened(op, *args, **kwargs):
    """A product of bfloat16 matrices as a GPU takes it, with sums in float32. Most CPUs take it very slowly."""
    if args[0].dtype != torch.bfloat16 or len({t.dtype for t in tensors(args)}) > 1:
        return op(*args, **kwargs)
    return op(*each(Tensor.float, args), **kwargs).bfloat16()


def _allocator(op):
    def kernel(*args, device, **kwargs):
        host = op(*args, device="cpu", **kwargs)
        if host.is_floating_point():
            host.new_empty(0).set_(host.untyped_storage()).fill_(torch.nan)  # so that reading it first shows
        return adopt(host, index_of(device))

    return kernel


def _resize(tensor, size, memory_format=None):
    if list(tensor.shape) != list(size):
        native.rebind(tensor, adopt(to_host(tensor).clone().resize_(size), tensor.device.index))
    return tensor


def _copy(target, source, non_blocking=False):
    if target.device == source.device:
        return launch("copy_", aten.copy_.default, (target, source), written=[target])
    on_device, other = (target, source) if target.is_cuda else (source, target)
    stream = current_stream(on_device.device)
    if not stream.capture:
        stream.use("copy_", [ledger(source)] if source.is_cuda else [], [ledger(target)] if target.is_cuda else [])
    if stream.capture or not (non_blocking and other.is_pinned()):
        _wait(on_device, "a copy between devices")
    aten.copy_.default(*(to_host(t) if t.is_cuda else t for t in (target, source)))
    return target


def register():
    special = {"copy_": _copy, "resize_": _resize}
    special |= {
        "empty.memory_format": _allocator(aten.empty.memory_format),
        "empty_strided": _allocator(aten.empty_strided.default),
    }
    for full_name in torch._C._dispatch_get_registrations_for_dispatch_key("CPU"):
        namespace, _, name = full_name.partition("::")
        if namespace != "aten" or name in special or torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CUDA"):
            continue
        _library.impl(name, _on_first_call(name), "CUDA")
    for name, kernel in special.items():
        _library.impl(name, kernel, "CUDA")


def _on_first_call(name):
    """Looking all operators up would add a second to the start of every process."""

    @functools.cache
    def build():
        packet, _, overload = name.partition(".")
        op = getattr(getattr(aten, packet), overload or "default")
        # A view's kernel touches no data, so the CPU's serves as it is.
        return functools.partial(op._op_dk, torch._C.DispatchKey.CPU) if op.is_view else _kernel(op)

    return lambda *args, **kwargs: build()(*args, **kwargs)
