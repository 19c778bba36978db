"""A client of Ray's Jobs API, for `submit`."""

import asyncio
import contextlib
import logging
import os
import queue
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any

from jobs.cluster.connect import NO_REPORTS, import_ray
from jobs.cluster.submission import Submission
from partitioning.io import InputError, SagepipeError, log
from partitioning.io.machine import environment

_POLL_SECONDS = 1


class RayJob:
    """One job on a cluster, by its submission id. It need not exist yet."""

    def __init__(self, client: Any, job_id: str) -> None:
        self._client = client
        self.id = job_id

    def info(self) -> Any:
        """Returns Ray's details of the job, or None if the cluster has no such job."""
        return next((job for job in self._client.list_jobs() if job.submission_id == self.id), None)

    def start(self, submission: Submission, seconds: float | None) -> None:
        """Submits the job.

        One of this id that is running or has succeeded is left alone, and one that has failed runs again. The job ends
        itself after `seconds`, which count from its first try unless that deadline has passed.
        """
        deadline = time.time() + seconds if seconds else None
        found = self.info()
        if found:
            if (found.metadata or {}).get("sagepipe") != submission.fingerprint:
                raise InputError(f"The cluster's job {self.id} is another command. Give this one its own --job-id.")
            if found.status not in ("FAILED", "STOPPED"):
                log.info("Attaching to job %s.", self.id)
                return
            first_deadline = float(found.metadata.get("deadline") or 0)
            if deadline and first_deadline > time.time():
                deadline = min(deadline, first_deadline)
            self._client.delete_job(self.id)
        with submission.packed(f"This is try {uuid.uuid4().hex[:10]}.", deadline) as arguments:
            self._client.submit_job(submission_id=self.id, **arguments)
        log.info("Submitted job %s.", self.id)

    def follow(self) -> list[str]:
        """Logs the output of the job's current try until it ends, and returns its lines."""
        chunks: queue.SimpleQueue[str] = queue.SimpleQueue()
        threading.Thread(target=lambda: asyncio.run(self._stream(chunks)), daemon=True).start()
        first_line = self._first_line()  # None once the stream has reached it; earlier lines are of other tries
        unread = ""  # the start of a line whose end has not come yet
        shown = 0
        while not self._client.get_job_status(self.id).is_terminal():
            time.sleep(_POLL_SECONDS)
            *lines, unread = (unread + "".join(chunks.get() for _ in range(chunks.qsize()))).split("\n")
            for line in lines:
                if not first_line:
                    log.info("%s", line, extra={"verbatim": True})
                    shown += 1
                elif line.endswith(first_line):
                    first_line = None
        lines = self.logs().removesuffix("\n").split("\n")  # the stream may have broken, or lag
        for line in lines[shown:]:
            log.info("%s", line, extra={"verbatim": True})
        return lines

    async def _stream(self, chunks: "queue.SimpleQueue[str]") -> None:
        with contextlib.suppress(Exception):
            async for chunk in self._client.tail_job_logs(self.id):
                chunks.put(chunk)

    def logs(self) -> str:
        """Returns the output of the current try. Ray appends each try's to that of the last with the same id."""
        text = str(self._client.get_job_logs(self.id))
        first_line = self._first_line()
        return text.partition(f"{first_line}\n")[2] if first_line else text

    def _first_line(self) -> str | None:
        first_line: str | None = (self._client.get_job_info(self.id).metadata or {}).get("first_line")
        return first_line

    def stop(self) -> None:
        self._client.stop_job(self.id)
        while not self._client.get_job_status(self.id).is_terminal():
            time.sleep(_POLL_SECONDS)


@contextlib.contextmanager
def ray_job(address: str, job_id: str, verbose: bool) -> Iterator[RayJob]:
    """Yields a job of the cluster at `address`, and turns the API's failures into our errors."""
    if not address.startswith(("http://", "https://")):
        raise InputError("--address or $RAY_API_SERVER_ADDRESS must be the Jobs API's URL, such as http://head:8265.")
    has_token = os.environ.get("RAY_AUTH_TOKEN") or os.environ.get("RAY_AUTH_TOKEN_PATH")
    mode = {"RAY_AUTH_MODE": "token"} if has_token else {}
    # Ray prefers these variables to the address that it is given.
    with environment(**NO_REPORTS, **mode, RAY_ADDRESS=address, RAY_API_SERVER_ADDRESS=address):
        ray = import_ray()
        from ray.job_submission import JobSubmissionClient

        if not verbose:
            for name in ("ray", "ray.dashboard.modules.dashboard_sdk"):
                logging.getLogger(name).setLevel(logging.WARNING)
        try:
            yield RayJob(JobSubmissionClient(address), job_id)
        except ray.exceptions.AuthenticationError:
            raise InputError(
                f"Ray's token for {address} is missing or wrong. Set RAY_AUTH_TOKEN to the cluster's."
            ) from None
        except (OSError, RuntimeError) as error:
            raise SagepipeError(
                f"The Jobs API at {address} failed: {error} If job {job_id} had started, --job-id attaches to it."
            ) from error
