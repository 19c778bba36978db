"""Makes PyPI's DGL act as its CUDA build, if the variable below is set when a graph is first moved.

Every call into DGL's C++ goes through one class. An array or a graph there is marked with the device that it claims to
be on. A call may not mix devices, its results are on that of its arguments, and it waits for the device, as most do.
"""

import os
import sys
import weakref

from tests.gpu.standin.operators import adopt, ledger, to_host
from tests.gpu.standin.streams import Fault, current_stream, host_waits

ENABLED = "STANDIN_DGL_HAS_CUDA"
WITHOUT_ADAPTER = "without adapter"  # a value of that variable
_PINNED = "pinned"
_CUDA = 2  # DLPack's number for it
# These calls take their other arrays, such as fanouts and counts of nodes, on the host.
_ON_THE_DEVICE = {"_CAPI_DGLSampleNeighbors": slice(2), "_CAPI_DGLHeteroCreateHeteroGraphWithNumNodes": slice(2)}
_places = {}  # by the object's id: a device's index, or _PINNED


def _mark(value, place):
    if not hasattr(value, "handle"):
        return value
    _places[id(value)] = place
    weakref.finalize(value, _places.pop, id(value), None)
    return value


def install(dgl):
    backend, function = dgl.backend, dgl._ffi.function.Function
    call, to_array, to_tensor = function.__call__, backend.zerocopy_to_dgl_ndarray, backend.zerocopy_from_dgl_ndarray

    def marked_call(self, *args):
        name, place = getattr(self, "__name__", ""), _places.get(id(args[0])) if args else None
        if name == "_CAPI_DGLHeteroCopyTo" and ENABLED in os.environ:
            copy = call(self, args[0], 1, 0)
            return _mark(copy, args[2]) if args[1] == _CUDA else copy
        if name == "_CAPI_DGLHeteroContext" and isinstance(place, int):
            return dgl.ndarray.gpu(place)
        if name == "_CAPI_DGLHeteroPinMemory_":
            return _mark(args[0], _PINNED)
        if name == "_CAPI_DGLHeteroIsPinned":
            return place == _PINNED
        checked = args[_ON_THE_DEVICE.get(name, slice(None))]
        flat = [item for arg in checked for item in (arg if isinstance(arg, list) else [arg])]
        data = [item for item in [*flat, self] if id(item) in _places or has_data(item)]
        places = {_places.get(id(item)) for item in data} - {_PINNED}
        if len(places) > 1:
            raise Fault(f"DGL's {name} was given arrays on the devices {places}")
        result, place = call(self, *args), places.pop() if places else None
        if place is None:
            return result
        if any(isinstance(item, dgl.ndarray.NDArray) for item in data):
            host_waits(current_stream(place).clock, name)
        return _mark(result, place)

    def has_data(item):
        if isinstance(item, dgl.ndarray.NDArray):
            return all(item.shape)  # an empty one is DGL's None, on any device
        return isinstance(item, dgl.heterograph_index.HeteroGraphIndex)

    def array_of(tensor):
        if not tensor.is_cuda:
            return to_array(tensor)
        if ENABLED not in os.environ:
            raise dgl.DGLError("Device API cuda is not enabled. Please install the cuda version of dgl.")
        tensor = tensor.contiguous()
        current_stream(tensor.device).use("DGL", [ledger(tensor)], [])
        return _mark(to_array(to_host(tensor)), tensor.device.index)

    def tensor_of(array):
        place = _places.get(id(array))
        return adopt(to_tensor(array), place) if isinstance(place, int) else to_tensor(array)

    function.__call__ = marked_call
    dgl._ffi.base.is_tensor_adaptor_enabled = lambda: os.environ.get(ENABLED) != WITHOUT_ADAPTER
    for module in (backend, sys.modules["dgl.backend.pytorch.tensor"]):
        module.zerocopy_to_dgl_ndarray, module.zerocopy_from_dgl_ndarray = array_of, tensor_of
