"""Counter-based random numbers: each is a hash of a *random key*, so it is the same on any device, worker and restart.

The hash is that of `partitioning.formats.id_hashes.mix`, on int64 tensors that hold its unsigned bits.
"""

import hashlib

import numpy as np
import torch
from torch import Tensor

from partitioning.formats.id_hashes import GOLDEN, MIX_1, MIX_2

_FEISTEL_ROUNDS = 6


def _signed(value: int) -> int:
    return value - 2**64 if value >= 2**63 else value


def top_bits(x: Tensor, bits: int) -> Tensor:
    """Returns the highest `bits` bits. This is a logical shift, which torch has only for unsigned types."""
    return (x >> (64 - bits)) & ((1 << bits) - 1)


def mix(x: Tensor) -> Tensor:
    """Hashes each value with SplitMix64."""
    x = x + _signed(GOLDEN)
    x = (x ^ top_bits(x, 34)) * _signed(MIX_1)
    x = (x ^ top_bits(x, 37)) * _signed(MIX_2)
    return x ^ top_bits(x, 33)


def below(hashes: Tensor, bounds: Tensor | int) -> Tensor:
    """Turns hashes into uniform integers from 0 up to, but without, `bounds`, which must be less than 2^31."""
    return (top_bits(hashes, 32) * bounds) >> 32


def permute(numbers: Tensor, count: int, key: int) -> Tensor:
    """Returns where some of the numbers below `count` land in a random permutation, without making all of it.

    A Feistel network permutes the numbers below a power of four. It is applied again to those that land too high.
    """
    bits = max(((count - 1).bit_length() + 1) // 2, 1)
    round_keys = torch.tensor([random_key(key, turn) for turn in range(_FEISTEL_ROUNDS)])
    round_tables = top_bits(mix(torch.arange(2**bits) ^ round_keys[:, None]), bits).numpy()  # a half has few values
    landed = numbers.numpy().copy()
    pending = np.arange(len(landed))
    while len(pending):
        left, right = landed[pending] >> bits, landed[pending] & (2**bits - 1)
        for table in round_tables:
            left ^= table.take(right)
            left, right = right, left
        joined = left << bits | right
        landed[pending] = joined
        pending = pending[joined >= count]
    return torch.from_numpy(landed)


def random_key(*parts: int | str) -> int:
    """Returns a non-negative 63-bit random key for a tuple such as (seed, "step", 17)."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "little") >> 1
