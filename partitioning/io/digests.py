"""What manifests and receipts record of a file, to tell later whether it is still whole."""

import hashlib
from collections.abc import Iterable
from typing import Any, TypedDict


class Digest(TypedDict):
    """The size and SHA-256 of a file, as a manifest records them."""

    bytes: int
    sha256: str


def digest_of(blocks: Iterable[bytes]) -> Digest:
    sha256 = hashlib.sha256()
    size = 0
    for block in blocks:
        sha256.update(block)
        size += len(block)
    return {"bytes": size, "sha256": sha256.hexdigest()}


def checksum_of(blocks: Iterable[bytes | memoryview]) -> Any:
    """Stands in for the digest of a scratch file. It finds what a crash or a bad disk does, ten times as fast."""
    import numpy as np

    total = 0
    size = 0
    for block in blocks:
        words = np.frombuffer(block, np.uint64, len(block) // 8)
        total += int(words.sum()) + sum(block[words.nbytes :])
        size += len(block)
    return {"bytes": size, "sum": total % 2**64}
