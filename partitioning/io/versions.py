"""Tells whether a file has changed: by its store's stamp where that can be trusted, and otherwise by its content."""

import os
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from partitioning.io.redaction import has_query, redacted
from partitioning.io.storage import Folder, fingerprint, is_local

# Build tools and archivers give all their files one time, in 1970 or 1980, whatever the content.
_LAST_PLACEHOLDER_TIME = datetime.fromisoformat("1981-01-01T00:00:00+00:00").timestamp()


def version_of(info: dict[str, Any]) -> str:
    """Returns a file's size and its stamp, from whichever field of fsspec's `info` its store fills, if any."""
    fields = ("ETag", "etag", "generation", "mtime", "created")
    stamps = (info[key] for key in fields if info.get(key) not in (None, ""))
    stamp = next(stamps, "")  # a listing and a look-up may give one time in two forms
    return f"{info['size']}:{stamp.timestamp() if isinstance(stamp, datetime) else stamp}"


def identity_of(url: str, version: str) -> list[str]:
    """Returns a JSON value that changes with a file's content, and not with the password or signature in its URL.

    `version` is what `version_of` gave. A size alone says nothing, so a file that has no usable stamp is read.
    """
    stamp = version.partition(":")[2]
    if is_local(url):
        has_real_time = float(stamp) > _LAST_PLACEHOLDER_TIME
        return [url, version if has_real_time else _content_digest(url)]
    is_stamped = bool(stamp) and not has_query(url)  # two queries may give different files one stamp
    return [redacted(url), version if is_stamped else _content_digest(url)]


def change_times(urls: Iterable[str]) -> str:
    """Returns a fingerprint of when each local file last changed in any way.

    Unlike a modification time, no writer can set it back. But a change of owner or mode moves it too, so it suits only
    decisions in which a false alarm costs no more than some work.
    """
    stats = [os.stat(url) for url in urls if is_local(url)]
    # A file with a placeholder time is known by its content, which is surer still.
    return fingerprint([stat.st_ctime_ns for stat in stats if stat.st_mtime > _LAST_PLACEHOLDER_TIME])


def _content_digest(url: str) -> str:
    return Folder(url).digest("")["sha256"]
