"""Ray's Jobs API, with its failures as ours."""

import contextlib
import logging
import os
import time
from collections.abc import Iterator
from typing import Any

from jobs.cluster.connect import NO_REPORTS, environment, import_ray
from jobs.cluster.submission import Submission
from partitioning.errors import InputError, SagepipeError
from partitioning.progress import log

_POLL_SECONDS = 1


class RayJob:
    def __init__(self, client: Any, job_id: str) -> None:
        self._client, self.id = client, job_id

    def info(self) -> Any:
        """None if the cluster has no such job."""
        return next((job for job in self._client.list_jobs() if job.submission_id == self.id), None)

    def start(self, submission: Submission) -> None:
        """A job of this id that is running or has succeeded is left alone. One that has failed runs again."""
        if found := self.info():
            if (found.metadata or {}).get("sagepipe") != submission.fingerprint:
                raise InputError(f"The cluster's job {self.id} is another command. Give this one its own --job-id.")
            if found.status not in ("FAILED", "STOPPED"):
                log.info("Attaching to job %s.", self.id)
                return
            self._client.delete_job(self.id)
        with submission.packed() as arguments:
            self._client.submit_job(submission_id=self.id, **arguments)
        log.info("Submitted job %s.", self.id)

    def follow(self) -> list[str]:
        """Passes on the job's output until it ends, and returns its lines."""
        shown = 0
        while True:
            ended = self._client.get_job_status(self.id).is_terminal()
            *lines, rest = self.logs().split("\n")
            lines += [rest] * bool(ended and rest)
            for line in lines[shown:]:
                log.info("%s", line, extra={"verbatim": True})
            if ended:
                return lines
            shown = len(lines)
            time.sleep(_POLL_SECONDS)

    def logs(self) -> str:
        return str(self._client.get_job_logs(self.id))

    def stop(self) -> None:
        self._client.stop_job(self.id)
        while not self._client.get_job_status(self.id).is_terminal():
            time.sleep(_POLL_SECONDS)


@contextlib.contextmanager
def ray_job(address: str, job_id: str, verbose: bool) -> Iterator[RayJob]:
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
