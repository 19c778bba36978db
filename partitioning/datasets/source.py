"""A data set's published files on local disk: downloaded once, and unpacked for as long as they are read."""

import base64
import contextlib
import http.client
import io
import math
import shutil
import tarfile
import tempfile
import urllib.parse
import urllib.request
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from partitioning.io import Folder, InputError, SagepipeError, filesystem, fingerprint, is_local, log, track
from partitioning.io.private import FILE_MODE, make_private_folder
from partitioning.io.storage import disk_errors_named

_MEGABYTE = 1_000_000
_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class Files:
    """An unpacked data set. `origin` is where it came from, for error messages."""

    origin: str
    folder: Path

    def find(self, name: str) -> Path:
        """Returns the file whose path ends in `name`, gzipped or not, however deep the archive keeps it."""
        found = [*self.folder.rglob(name), *self.folder.rglob(f"{name}.gz")]
        if not found:
            raise InputError(f"{self.origin} has no {name}. Give this data set's archive, or the folder it unpacks to.")
        return min(found, key=lambda path: len(path.parts))


@contextlib.contextmanager
def published_files(url: str, cache: Path) -> Iterator[Files]:
    """Yields the files of a folder or an archive. An archive at a remote URL is first downloaded into the cache."""
    if is_local(url) and not Path(url).exists():
        raise InputError(f"{url} does not exist. Check --from.")
    if is_local(url) and Path(url).is_dir():
        yield Files(url, Path(url))
        return
    archive = Path(url) if is_local(url) else _download(url, cache / "downloads")
    make_private_folder(cache)
    with tempfile.TemporaryDirectory(prefix="unpacked-", dir=cache) as folder:
        log.info("Unpacking %s.", archive)
        try:
            with disk_errors_named(folder):
                _unpack(archive, folder)
        except (zipfile.BadZipFile, tarfile.TarError, shutil.ReadError, EOFError):
            if not is_local(url):
                archive.unlink()
            raise InputError(f"{url} is cut off, or is not a zip or tar archive. Fetch it again.") from None
        yield Files(url, Path(folder))


def _unpack(archive: Path, folder: str) -> None:
    if zipfile.is_zipfile(archive):
        shutil.unpack_archive(archive, folder, "zip")
        return
    with tarfile.open(archive) as tar:  # its own safe extraction came with Python 3.11.4
        for member in filter(tarfile.TarInfo.isfile, tar):
            target = Path(folder, member.name).resolve()
            if not target.is_relative_to(Path(folder).resolve()):
                raise tarfile.TarError(f"{member.name} lies outside the archive")
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("wb") as file:
                shutil.copyfileobj(tar.extractfile(member) or io.BytesIO(), file)


def _download(url: str, downloads: Path) -> Path:
    path = downloads / fingerprint(url)
    if path.exists():
        log.info("Using the copy of %s in %s.", url, downloads)
        return path
    log.info("Downloading %s.", url)
    make_private_folder(downloads)
    with Folder(downloads).writing(path.name) as draft:
        draft.touch(FILE_MODE)
        if url.startswith(("http://", "https://")):
            _fetch(url, draft)
        else:
            fs, remote = filesystem(url)
            if not fs.isfile(remote):
                raise InputError(f"{url} is not a file. With a remote URL, --from must name the data set's archive.")
            fs.get_file(remote, str(draft))
    return path


def _request(url: str) -> urllib.request.Request:
    """Moves any login from the URL to a header. urllib would take it for part of the host, and quote it in an error."""
    parts = urllib.parse.urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    request = urllib.request.Request(parts._replace(netloc=host).geturl())
    if login:
        encoded = base64.b64encode(urllib.parse.unquote_to_bytes(login)).decode()
        request.add_unredirected_header("Authorization", f"Basic {encoded}")
    return request


def _fetch(url: str, path: Path) -> None:
    try:
        with urllib.request.urlopen(_request(url), timeout=_TIMEOUT_SECONDS) as response, path.open("wb") as file:
            megabytes = math.ceil((response.length or 0) / _MEGABYTE)
            file.writelines(track(iter(lambda: response.read(_MEGABYTE), b""), "download (MB)", megabytes))
            if response.length:
                raise ConnectionError(f"it ended {response.length:,} bytes early")
    except (urllib.error.URLError, http.client.HTTPException, ConnectionError, TimeoutError) as error:
        raise SagepipeError(f"Cannot download {url}: {error}. Try again, or give a copy with --from.") from None
