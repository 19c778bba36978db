"""Retries calls to a remote store, with exponential backoff, so that a job outlasts a short outage."""

import errno
import functools
import os
import sys
import time
from collections.abc import Callable
from typing import Any

from fsspec.spec import AbstractBufferedFile

from partitioning.io.errors import InputError
from partitioning.io.progress import log
from partitioning.io.redaction import redacted, redacted_error

_ANSWERS = FileExistsError, IsADirectoryError, NotADirectoryError
_BLOCK_BYTES = 8 << 20
_FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 8


class RetryingFileSystem:
    """Wraps an fsspec file system, and retries each failed call for `$SAGEPIPE_STORAGE_SECONDS`."""

    def __init__(self, fs: Any, url: str = "", path: str = "") -> None:
        """`path` is `url` as the file system spells it. From the two, errors can name whole URLs."""
        self._fs = fs
        self._url = url
        self._path = path
        self.is_s3 = hasattr(fs, "call_s3")

    def __getattr__(self, name: str) -> Any:
        def method(*args: Any, **kwargs: Any) -> Any:
            remote_path = args[1] if name == "put_file" else args[0]
            return self._call(functools.partial(getattr(self._fs, name), *args, **kwargs), remote_path)

        return method

    def unstrip_protocol(self, path: str) -> str:
        """Returns the URL of another path in this store. fsspec's own method loses the host or the account."""
        url = self._url.rstrip("/").split("/")
        own = self._path.rstrip("/").split("/")
        while own and url and own[-1] == url[-1]:
            del own[-1], url[-1]
        return "/".join([*url, *path.split("/")[len(own) :]])

    def rm_file_if_match(self, path: str, etag: str) -> None:
        """Deletes an S3 object only if it still has `etag`. A server without that feature gets a plain delete."""
        bucket, key, _ = self._fs.split_path(path)
        try:
            self._call(lambda: self._fs.call_s3("delete_object", Bucket=bucket, Key=key, IfMatch=etag), path)
        except OSError as error:
            if error.errno != errno.ENOSYS:
                raise
            self.rm_file(path)

    # fsspec's own forms of these three take a failure for a no.
    def exists(self, path: str) -> bool:
        return self._kind(path) is not None

    def isdir(self, path: str) -> bool:
        return self._kind(path) == "directory"

    def isfile(self, path: str) -> bool:
        return self._kind(path) == "file"

    def _kind(self, path: str) -> str | None:
        try:
            return str(self.info(path)["type"])
        except FileNotFoundError:
            return None

    def open(self, path: str, mode: str) -> AbstractBufferedFile:
        """Opens a file for reading. Each block is fetched by a call of its own, which is retried."""
        return AbstractBufferedFile(self, path, mode, _BLOCK_BYTES)

    def _call(self, function: Callable[[], Any], path: str) -> Any:
        seconds = float(os.environ.get("SAGEPIPE_STORAGE_SECONDS", 120))
        deadline = time.monotonic() + seconds
        pause = _FIRST_PAUSE_SECONDS
        while True:
            try:
                return function()
            except Exception as error:  # each store's client has kinds of its own
                url = redacted(self.unstrip_protocol(path))
                _raise_if_final(error, url)
                if time.monotonic() > deadline:
                    reason = redacted(f"no answer for {seconds:g} s ({error})")
                    raise OSError(errno.EIO, reason, url) from redacted_error(error)
                if pause == _FIRST_PAUSE_SECONDS:
                    log.warning("%s does not answer (%s). Trying again for %g s.", url, error, seconds)
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def _raise_if_final(error: Exception, url: str) -> None:
    """Raises an error that trying again cannot mend, as the same kind of exception whichever store it came from."""
    # The clients of Azure and of GCS give an HTTP status, but for GCS's 403, which is a bare OSError.
    status = getattr(error, "status_code", None) or getattr(error, "code", None)
    if isinstance(error, PermissionError) or status in (401, 403) or str(error).startswith("Forbidden"):
        raise OSError(errno.EACCES, redacted(str(error)), url) from redacted_error(error)
    if isinstance(error, FileNotFoundError) or status == 404:
        raise OSError(errno.ENOENT, redacted(str(error)), url) from redacted_error(error)
    if isinstance(error, _ANSWERS) or (isinstance(error, OSError) and error.errno in (errno.EINVAL, errno.ENOSYS)):
        raise error
    aws = sys.modules.get("botocore.exceptions")
    setup = (aws.NoCredentialsError, aws.PartialCredentialsError, aws.ParamValidationError) if aws else ()
    if isinstance(error, (ValueError, TypeError, NotImplementedError, *setup)):
        raise InputError(f"Cannot use {url}: {error}. Check the URL, and your keys.") from redacted_error(error)
