"""A remote store that is given time to come back when it goes away."""

import errno
import functools
import os
import sys
import time
from typing import Any

from fsspec.spec import AbstractBufferedFile

from partitioning.errors import InputError
from partitioning.progress import log

_ANSWERS = FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError, NotADirectoryError
_BLOCK_BYTES = 8 << 20


class PatientFileSystem:
    """An fsspec file system whose calls are tried again for `$SAGEPIPE_STORAGE_SECONDS`."""

    def __init__(self, fs: Any) -> None:
        self._fs = fs

    def __getattr__(self, name: str) -> Any:
        return functools.partial(self._call, name)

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
        """For reading, by ranges that are each a patient call."""
        return AbstractBufferedFile(self, path, mode, _BLOCK_BYTES)

    def _call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        seconds = float(os.environ.get("SAGEPIPE_STORAGE_SECONDS", 120))
        deadline, pause = time.monotonic() + seconds, 0.5
        while True:
            try:
                return getattr(self._fs, name)(*args, **kwargs)
            except Exception as error:  # each store's client has kinds of its own
                url = self._fs.unstrip_protocol(args[name == "put_file"])
                _raise_if_final(error, url)
                if time.monotonic() > deadline:
                    raise OSError(errno.EIO, f"no answer for {seconds:g} s ({error})", url) from error
                if pause == 0.5:
                    log.warning("%s does not answer (%s). Trying again for %g s.", url, error, seconds)
            time.sleep(pause)
            pause = min(2 * pause, 8)


def _raise_if_final(error: Exception, url: str) -> None:
    if isinstance(error, PermissionError | FileNotFoundError):
        code = errno.EACCES if isinstance(error, PermissionError) else errno.ENOENT
        raise OSError(code, str(error), url) from error
    if isinstance(error, _ANSWERS) or (isinstance(error, OSError) and error.errno == errno.EINVAL):
        raise error
    aws = sys.modules.get("botocore.exceptions")
    setup = (aws.NoCredentialsError, aws.PartialCredentialsError, aws.ParamValidationError) if aws else ()
    if isinstance(error, (ValueError, TypeError, NotImplementedError, *setup)):
        raise InputError(f"Cannot use {url}: {error}. Check the URL, and your keys.") from error
