"""The life of one Ray Train worker: it calls the driver's functions, and tells the driver what happens meanwhile."""

import contextlib
import gc
import glob
import logging
import os
import queue
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

import ray
import ray.train
import torch

from jobs.cluster.bootstrap import IDLE_POLL_SECONDS, LaunchSpec, posting_errors
from jobs.cluster.messages import Heartbeat, Logged, Message, Returned, Started
from partitioning.io import log
from partitioning.io.events import Event, listening
from pipeline.runtime import resize
from pipeline.training.events import EpochEnded


class RayWorker:
    """Serves a `TrainerActor`, which has the functions to call and keeps the messages for the driver."""

    def __init__(self, launch: LaunchSpec, trainer: Any) -> None:
        self._launch = launch
        self._trainer = trainer
        self._rank = torch.distributed.get_rank()
        self._activity = 0  # see `Heartbeat`
        self._unreported: queue.Queue[EpochEnded] = queue.Queue()
        self._ended = threading.Event()

    def serve(self) -> None:
        """Calls each function that the trainer is given, until it ends."""
        torch.set_num_threads(self._launch.threads)
        log.handlers = [_Forward(self._send_record)]
        log.setLevel(logging.INFO)
        log.propagate = False
        self._send_started()
        threading.Thread(target=self._beat, args=[threading.get_ident()], daemon=True).start()
        threading.Thread(target=self._report_epochs, daemon=True).start()
        try:
            with listening(Event, self._send_event):
                self._call_functions()
            self._unreported.join()
        finally:
            self._ended.set()

    def _call_functions(self) -> None:
        number = 0
        while True:
            current = ray.get(self._trainer.call_after.remote(number))
            if not current:
                break
            number, call = current
            if not call:
                time.sleep(IDLE_POLL_SECONDS)
                continue
            with posting_errors(self._trainer):
                function = call.open()
            with resize.working():
                with posting_errors(self._trainer):
                    result = function()
                self._send(Returned(self._rank, result if self._rank == 0 else None))
            gc.collect()  # the next function may need this one's memory

    def _send(self, message: Message) -> None:
        ray.get(self._trainer.post.remote(ray.cloudpickle.dumps(message)))

    def _send_started(self) -> None:
        context = ray.get_runtime_context()
        logs = glob.escape(os.path.join(context.get_temp_dir(), context.get_session_name(), "logs"))
        started = Started(
            rank=self._rank,
            group_size=torch.distributed.get_world_size(),
            host=socket.gethostname(),
            node=context.get_node_id(),
            log_files=f"{logs}/worker-{context.get_worker_id()}-*",
            placement_group=ray.util.get_current_placement_group(),
        )
        self._send(started)

    def _send_record(self, record: logging.LogRecord) -> None:
        self._activity += 1
        self._send(Logged(self._rank, record.levelno, record.getMessage()))

    def _send_event(self, event: Event) -> None:
        self._activity += 1
        if self._rank == 0:  # it speaks for all
            self._send(event)
        if isinstance(event, EpochEnded) and self._launch.name:
            self._unreported.put(event)

    def _report_epochs(self) -> None:
        """Reports epochs to Ray Train's dashboard. It has its own thread, because a report waits for all workers."""
        while True:
            ended = self._unreported.get()
            with contextlib.suppress(ray.exceptions.RayError):  # the job is ending, and has its own error to tell
                ray.train.report(ended.epoch.as_metrics(ended.number) | {"steps": ended.steps})
            self._activity += 1
            self._unreported.task_done()

    def _beat(self, working_thread: int) -> None:
        while not self._ended.wait(self._launch.beat_seconds):
            innermost = sys._current_frames()[working_thread]
            # Each call has a new frame, on which this flag is set. Keeping the frame to compare would keep its tensors.
            if innermost.f_trace_lines:
                self._activity += 1
                innermost.f_trace_lines = False
            frames = reversed(traceback.extract_stack(innermost))
            del innermost
            stack = [f"{frame.name} ({os.path.basename(frame.filename)}:{frame.lineno})" for frame in frames]
            self._send(Heartbeat(self._rank, self._activity, stack))


class _Forward(logging.Handler):
    def __init__(self, send: Callable[[logging.LogRecord], None]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        self._send(record)
