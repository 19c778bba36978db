"""Holds what a server answers from, and replaces it when a root has published another night."""

import datetime
import gc
import threading
import time
from typing import NamedTuple

from jobs.serve.settings import ServeRequest
from partitioning.formats.nights import Night, Root
from partitioning.io import Folder, log
from partitioning.io.machine import return_freed_memory
from pipeline.serving.opening import spec_of_folders, spec_of_night
from pipeline.serving.served import ServedGraph

_POLLS_AFTER_A_FAILED_LOAD = 6  # that are left out, since loading a large graph takes a core for a while


class Current(NamedTuple):
    """What a request is answered from, from its start to its end."""

    served: ServedGraph
    night: str | None = None  # its date
    night_id: str | None = None


class Watcher:
    """Loads the graph and the model when it is made. Between `start` and `stop`, it follows the root's latest night.

    Attributes:
        current: It is replaced in one step, once the next night is wholly in memory.
        is_behind: The last look at the root failed, so there may be a later night.
    """

    def __init__(self, request: ServeRequest) -> None:
        self._request = request
        self._root = None if request.root is None else Root(Folder(request.root))
        self._stopped = threading.Event()
        self.is_behind = False
        if self._root:
            self.current = self._load(self._root, self._root.latest())
        else:
            spec = spec_of_folders(Folder(str(request.graph)), Folder(str(request.model)), request.inference_settings())
            self.current = Current(ServedGraph(spec, request))
        return_freed_memory()

    def start(self) -> None:
        if self._root:
            threading.Thread(target=self._watch, args=[self._root], name="watcher", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def age_seconds(self) -> float | None:
        """Returns the time since the night's date began in UTC."""
        if self.current.night is None:
            return None
        began = datetime.datetime.fromisoformat(self.current.night).replace(tzinfo=datetime.UTC)
        return time.time() - began.timestamp()

    def _load(self, root: Root, night: Night) -> Current:
        spec = spec_of_night(root, night, self._request.inference_settings())
        loaded = Current(ServedGraph(spec, self._request), night.manifest.date, night.manifest.id)
        log.info("The night of %s is loaded.", night.manifest.date)
        return loaded

    def _watch(self, root: Root) -> None:
        polls = 1
        last_problem = None
        while not self._stopped.wait(polls * self._request.poll_seconds):
            polls = 1
            try:
                night = root.latest()
                if night.manifest.id != self.current.night_id:
                    root.inputs_of(night)
                    polls = _POLLS_AFTER_A_FAILED_LOAD
                    self.current = self._load(root, night)
                    polls = 1
                    gc.collect()
                    return_freed_memory()
                last_problem = None
            except Exception as error:  # whatever it is, the night in memory still answers
                if str(error) != last_problem:
                    log.warning("The night of %s is still served. %s", self.current.night, error)
                last_problem = str(error)
            self.is_behind = last_problem is not None
