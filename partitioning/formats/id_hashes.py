"""The 64-bit hash of a node's id, which decides the node's shard and its position there.

An integer and its plain decimal text have one hash, so 7 matches "7" and not "007". Distinct 64-bit integers never
collide. Stored graphs depend on these functions, so they must never change.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# The constants of SplitMix64
GOLDEN = 0x9E3779B97F4A7C15
MIX_1 = 0xBF58476D1CE4E5B9
MIX_2 = 0x94D049BB133111EB
_INT64_MAX = str(2**63 - 1)
_INT64_MIN = str(-(2**63))


def mix(values: np.ndarray) -> np.ndarray:
    """Applies SplitMix64, a bijection of uint64 whose output bits all look independent."""
    x = values + np.uint64(GOLDEN)
    x ^= x >> np.uint64(30)
    x *= np.uint64(MIX_1)
    x ^= x >> np.uint64(27)
    x *= np.uint64(MIX_2)
    x ^= x >> np.uint64(31)
    return x


def hash_ids(ids: pa.Array) -> np.ndarray:
    """Returns the uint64 hashes of integer, whole decimal or string ids, none of which may be null."""
    if pa.types.is_integer(ids.type):
        values = ids.to_numpy()
        if values.dtype != np.uint64 or values.max(initial=0) < 2**63:
            return mix(values.astype(np.int64, copy=False).view(np.uint64))
    text = ids.cast(pa.large_string())
    hashes = _hash_text(text)
    whole = _is_int64(text)
    hashes[whole.to_numpy(zero_copy_only=False)] = hash_ids(text.filter(whole).cast(pa.int64()))
    return hashes


def shard_of(hashes: np.ndarray, shards: int) -> np.ndarray:
    """Returns the shard of each hash.

    Shards are equal ranges of hashes, so the nodes' order does not depend on their number.
    """
    return (((hashes >> np.uint64(32)) * np.uint64(shards)) >> np.uint64(32)).astype(np.int64)


def _is_int64(text: pa.Array) -> pa.Array:
    """Returns which strings are the plain decimal spelling of an int64."""
    plain = pc.match_substring_regex(text, r"\A(0|-?[1-9][0-9]{0,18})\z")
    limit = pc.if_else(pc.starts_with(text, "-"), _INT64_MIN, _INT64_MAX)
    fits = pc.or_(pc.less(pc.binary_length(text), pc.binary_length(limit)), pc.less_equal(text, limit))
    return pc.and_(plain, fits)


def _hash_text(text: pa.Array) -> np.ndarray:
    """Hashes all strings at once, eight bytes of each at a time, so that a long id costs only its own length."""
    if not len(text):
        return np.empty(0, np.uint64)
    _, offset_buffer, data_buffer = text.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64)[text.offset : text.offset + len(text) + 1]
    data = np.zeros(offsets[-1] - offsets[0] + 8, np.uint8)
    data[:-8] = np.frombuffer(data_buffer or b"", np.uint8)[offsets[0] : offsets[-1]]
    word_at: np.ndarray = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))
    lengths = np.diff(offsets)
    hashes = mix(mix(lengths.astype(np.uint64)))
    rows = np.flatnonzero(lengths)
    positions = offsets[rows] - offsets[0]
    bytes_left = lengths[rows]
    while len(rows):
        bits_past_end = (8 * np.maximum(8 - bytes_left, 0)).astype(np.uint64)
        hashes[rows] = mix(hashes[rows] ^ (word_at[positions] << bits_past_end))
        unfinished = bytes_left > 8
        rows = rows[unfinished]
        positions = positions[unfinished] + 8
        bytes_left = bytes_left[unfinished] - 8
    return hashes


class HashIndex:
    """Finds id hashes in an array of them, mostly with one read of memory.

    A hash's low bits pick a slot, which holds its high bits and, in place of the low ones, its position. The fifth or
    so of the hashes that lose their slot to another are mixed again, and go into a smaller index of the same kind.
    """

    def __init__(self, hashes: np.ndarray) -> None:
        self._count = len(hashes)
        self._low_bits = np.uint64((2 << len(hashes).bit_length()) - 1)
        self._slots = np.full(int(self._low_bits) + 1, self._low_bits)  # no position is as large
        slots = (hashes & self._low_bits).view(np.int64)
        self._slots[slots] = (hashes & ~self._low_bits) | np.arange(len(hashes), dtype=np.uint64)
        losers = np.flatnonzero(self._look_up(hashes) >= self._count)
        self._overflow = HashIndex(mix(hashes[losers])) if len(losers) else None
        self._overflow_positions = np.append(losers, -1)

    def find(self, hashes: np.ndarray) -> np.ndarray:
        """Returns the position of each hash in the array, or -1."""
        found = self._look_up(hashes)
        others = np.flatnonzero(found >= self._count)
        positions: np.ndarray = found.view(np.int64)
        if self._overflow and len(others):
            positions[others] = self._overflow_positions.take(self._overflow.find(mix(hashes.take(others))))
        else:
            positions[others] = -1
        return positions

    def _look_up(self, hashes: np.ndarray) -> np.ndarray:
        """Returns each hash's position if it has its slot, and otherwise a number that is too large for one."""
        slots = hashes & self._low_bits
        found: np.ndarray = self._slots.take(slots.view(np.int64))
        found ^= hashes
        found ^= slots
        return found
