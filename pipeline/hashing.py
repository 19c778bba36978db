"""Randomness as a pure function of a key, so that it is the same on any device, worker and restart.

Values are int64 tensors that hold the bits of `partitioning.keys.mix`'s unsigned ones.
"""

import hashlib

from torch import Tensor

from partitioning.keys import GOLDEN, MIX_1, MIX_2


def _signed(value: int) -> int:
    return value - 2**64 if value >= 2**63 else value


def top_bits(x: Tensor, bits: int) -> Tensor:
    """A logical shift to the right, which torch has only for unsigned types."""
    return (x >> (64 - bits)) & ((1 << bits) - 1)


def mix(x: Tensor) -> Tensor:
    x = x + _signed(GOLDEN)
    x = (x ^ top_bits(x, 34)) * _signed(MIX_1)
    x = (x ^ top_bits(x, 37)) * _signed(MIX_2)
    return x ^ top_bits(x, 33)


def below(hashes: Tensor, bounds: Tensor | int) -> Tensor:
    """Uniform integers from 0 up to, but without, bounds of less than 2^31."""
    return (top_bits(hashes, 32) * bounds) >> 32


def key_of(*parts: int | str) -> int:
    """A non-negative 63-bit key for, say, (seed, "step", 17)."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "little") >> 1
