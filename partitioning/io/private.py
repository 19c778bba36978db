"""Folders and files that only their owner can read. Caches are made of these, since they hold the user's data."""

import os
from pathlib import Path

FOLDER_MODE = 0o700
FILE_MODE = 0o600


def make_private_folder(folder: Path) -> None:
    """Makes a folder and any missing parents. Those that exist may be the user's own, so they are left as they are."""
    if not folder.is_dir():
        make_private_folder(folder.absolute().parent)
        folder.mkdir(FOLDER_MODE, exist_ok=True)


def private_opener(path: str, flags: int) -> int:
    """An `opener` for Python's `open`, which makes new files private."""
    return os.open(path, flags, FILE_MODE)
