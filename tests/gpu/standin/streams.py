"""Streams, events and CUDA graphs. Work runs at once, and vector clocks tell if a GPU must keep that order."""

import contextlib
import functools
import itertools
import threading
import warnings
import weakref

import torch

native = torch.ops.standin
_ids = itertools.count(1)
_streams = weakref.WeakValueDictionary()
_defaults = {}
_lock = threading.RLock()
_host = {}  # for each stream, the last launch that the host has waited for
_latest = {}  # for each stream, its last launch
_capturing = set()  # threads
sync_debug_mode = [0]


class Fault(RuntimeError):
    """What a GPU would have refused, or might have got wrong in silence."""


def index_of(device=None):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return native.device() if index is None or index < 0 else index


def _merge(clock, other):
    with _lock:
        for stream, time in other.items():
            clock[stream] = max(clock.get(stream, 0), time)


def host_waits(clock, why):
    if threading.get_ident() in _capturing or current_stream().capture:
        raise Fault(f"CUDA error: operation not permitted when stream is capturing ({why} waits for the device)")
    if sync_debug_mode[0] == "error":
        raise Fault(f"called a synchronizing CUDA operation ({why})")
    if sync_debug_mode[0] == "warn":
        warnings.warn(f"called a synchronizing CUDA operation ({why})", stacklevel=2)
    _merge(_host, clock)


class Event:
    def __init__(self):
        self.clock = {}

    def record(self, stream=None):
        self.clock = dict((stream or current_stream()).clock)

    def synchronize(self):
        host_waits(self.clock, "an event")


class Stream:
    def __init__(self, device=None, default=False):
        self.device = torch.device("cuda", index_of(device))
        self.name = next(_ids)
        self.stream_id = 0 if default else self.name
        self.clock = {}  # for each stream, the last launch that this one's next is sure to follow
        self.freed = []  # the uses, on any stream, of memory that this one's allocator may now hand out again
        self.capture = None
        _streams[self.name] = self

    def wait_event(self, event):
        _merge(self.clock, event.clock)

    def wait_stream(self, other):
        _merge(self.clock, other.clock)

    def record_event(self):
        (event := Event()).record(self)
        return event

    def synchronize(self):
        host_waits(self.clock, "a stream")

    def follows(self, use):
        stream, time = use
        return time <= max(self.clock.get(stream, 0), _host.get(stream, 0))

    def use(self, what, reads, writes):
        """Enters one launch in the ledgers of the memory that it touches."""
        with _lock:
            now = self.clock[self.name] = _latest[self.name] = self.clock.get(self.name, 0) + 1
            for ledger in [*reads, *writes]:
                if ledger.written and not self.follows(ledger.written):
                    raise Fault(f"{what} uses memory that another stream writes, with no wait between them")
            for ledger in writes:
                if not all(map(self.follows, ledger.reads.items())):
                    raise Fault(f"{what} writes memory that another stream reads, with no wait between them")
                ledger.written, ledger.reads = (self.name, now), {}
            for ledger in reads:
                ledger.reads[self.name] = now

    def allocate(self):
        with _lock:
            freed, self.freed = self.freed, []
            if not all(map(self.follows, freed)):
                raise Fault("a stream may reuse freed memory that another still uses, with no wait between them")


def current_stream(device=None):
    index = index_of(device)
    if stream_id := native.stream(index):
        return _streams[stream_id]
    if index not in _defaults:
        _defaults[index] = Stream(index, default=True)
    return _defaults[index]


def synchronize(device=None):
    host_waits(dict(_latest), "synchronize")


class Ledger:
    """Who last wrote one block of device memory, and who has read it since."""

    allocated = 0  # bytes, in all blocks

    def __init__(self, storage, stream):
        stream.allocate()
        self.written, self.reads, self.alive = None, {}, True
        self.captured = False  # a graph writes it
        self.in_graph_pool = stream.capture is not None
        Ledger.allocated += storage.nbytes()
        weakref.finalize(storage, self._free, stream, storage.nbytes()).atexit = False

    def _free(self, home, size):
        self.alive = False
        Ledger.allocated -= size
        uses = [*self.reads.items(), *filter(None, [self.written])]
        home.freed += [use for use in uses if use[0] != home.name and not self.in_graph_pool]


class CUDAGraph:
    """Operators do run while they are captured, to learn their shapes. But afterwards it is as if they had not."""

    def __init__(self):
        self.launches = []  # each a name and a function
        self._reads, self._writes, self._undo = set(), set(), []

    def add(self, name, function, reads):
        self.launches.append((name, function))
        self._reads |= set(reads)

    def note(self, writes):
        """`writes` has a tensor on the host for each ledger. Memory from outside the graph must be noted beforehand."""
        for ledger, tensor in writes.items():
            if ledger not in self._writes:
                self._writes.add(ledger)
                ledger.captured = True
                whole = tensor.new_empty(0).set_(tensor.untyped_storage())
                if not ledger.in_graph_pool:
                    self._undo.append(functools.partial(whole.copy_, whole.clone()))
                elif whole.is_floating_point():
                    self._undo.append(functools.partial(whole.fill_, torch.nan))

    def end(self):
        while self._undo:
            self._undo.pop()()

    def replay(self):
        if not all(ledger.alive or ledger.in_graph_pool for ledger in self._reads | self._writes):
            raise Fault("a CUDA graph uses memory that has been freed since its capture")
        current_stream().use("a CUDA graph", self._reads, self._writes)
        with torch.no_grad():
            for _, function in self.launches:
                function()


@contextlib.contextmanager
def graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    synchronize()
    with torch.cuda.stream(stream := stream or Stream()):
        stream.capture = cuda_graph
        _capturing.add(thread := threading.get_ident())
        try:
            yield
        finally:
            stream.capture = None
            _capturing.discard(thread)
            cuda_graph.end()
            if thread != threading.get_ident():
                raise Fault("CUDA error: attempt to terminate a thread-local capture sequence from another thread")
