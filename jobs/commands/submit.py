"""`sagepipe submit`: runs any other command as a job on a Ray cluster."""

import contextlib
import json
import os
import uuid
from typing import Any

from jobs.common import JobSettings, Result, job
from partitioning.io import InputError, log, setting
from partitioning.io.errors import error_for


class SubmitRequest(JobSettings):
    command: tuple[str, ...] | list[str] = setting("Its words.", default=(), metavar="COMMAND", kw_only=False)
    address: str | None = setting(
        "The URL of the cluster's Ray Jobs API, such as http://HEAD:8265. [default: $RAY_API_SERVER_ADDRESS]",
        default=None,
        metavar="URL",
    )
    job_id: str | None = setting(
        "A name for the job. If a job of this name exists, attach to it, or run it again if it failed.",
        default=None,
        metavar="ID",
    )
    deadline_seconds: float | None = setting(
        "Stop the job after this many seconds, even if `submit` is no longer attached to it.",
        default=None,
        low=1,
        high=10**9,
    )
    detach: bool = setting("Exit as soon as the job is submitted, without waiting for it.", default=False)
    status: bool = setting("Show the status of the job that --job-id names.", default=False)
    logs: bool = setting("Show the output so far of the job that --job-id names.", default=False)
    stop: bool = setting("Stop the job that --job-id names.", default=False)


@job(SubmitRequest)
def submit(request: SubmitRequest) -> Result:
    """Run a command on a Ray cluster, show its output, and exit with its exit status.

    Examples:
      sagepipe submit --address http://head:8265 -- train --graph s3://lake/graph --out s3://lake/model
      sagepipe submit --address http://head:8265 --job-id a1 --detach -- run --config job.yaml
      sagepipe submit --address http://head:8265 --job-id a1 --status
    """
    from jobs.cluster.jobs_api import ray_job
    from jobs.cluster.submission import Submission

    asking = request.status or request.logs or request.stop
    is_complete = not asking if request.command else bool(request.job_id)
    if not is_complete:
        raise InputError("Give a command after --, or --job-id alone or with --status, --logs or --stop.")
    submission = Submission.of(request.command) if request.command else None
    address = request.address or os.environ.get("RAY_API_SERVER_ADDRESS") or os.environ.get("RAY_ADDRESS", "")
    job_id = request.job_id
    with ray_job(address, job_id or f"sagepipe-{uuid.uuid4().hex[:10]}", request.verbose) as running:
        if submission:
            running.start(submission, request.deadline_seconds)
        elif not running.info():
            raise InputError(f"The cluster at {address} has no job {job_id}. Check --job-id.")
        extra: Result = {"logs": running.logs()} if request.logs else {}
        if request.stop:
            running.stop()
        if not (asking or request.detach):
            extra = _see_through(running, named=bool(job_id))
        info = running.info()
    return {
        "path": address,
        "job_id": running.id,
        "status": info.status.value,
        "exit_status": info.driver_exit_code,
    } | extra


def _see_through(running: Any, named: bool) -> Result:
    """Follows a job to its end, and returns its JSON result or raises its error."""
    try:
        lines = running.follow()
    except KeyboardInterrupt:
        if named:  # a scheduler may be about to try again
            log.warning(
                "Job %s is still running. Give its --job-id to attach to it, and add --stop to stop it.", running.id
            )
        else:
            running.stop()
        raise
    info = running.info()
    if info.status != "SUCCEEDED":
        said = [line.removeprefix("Error: ") for line in lines if line.startswith("Error: ")]
        reason = said[-1] if said else str(info.message).partition("\n")[0]
        raise error_for(info.driver_exit_code)(f"Job {running.id} {info.status.value.lower()}: {reason}")
    for line in reversed(lines):
        with contextlib.suppress(ValueError):
            if line.startswith("{"):
                return {"result": json.loads(line)}
    return {}
