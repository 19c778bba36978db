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
    """Returns the int64 that has the bits of an unsigned value."""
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
    """Turns hashes into uniform integers in [0, bounds). The bounds must be less than 2^31."""
    return (top_bits(hashes, 32) * bounds) >> 32


def permute(numbers: Tensor, count: int, key: int) -> Tensor:
    """Applies a random permutation of `range(count)` to some numbers, without building the whole permutation.

    A Feistel network permutes the numbers below a power of four. It is applied again to any that land at `count` or
    above, which is known as cycle walking.

    Args:
        numbers: Any numbers below `count`, in host memory.
        count: The size of the permutation.
        key: The random key that selects the permutation.
    """
    half_bits = max(((count - 1).bit_length() + 1) // 2, 1)
    round_keys = torch.tensor([random_key(key, number) for number in range(_FEISTEL_ROUNDS)])
    # Half a number has few possible values, so each round's function is a lookup table.
    round_tables = top_bits(mix(torch.arange(2**half_bits) ^ round_keys[:, None]), half_bits).numpy()
    result = numbers.numpy().copy()
    pending = np.arange(len(result))
    while len(pending):
        left = result[pending] >> half_bits
        right = result[pending] & (2**half_bits - 1)
        for table in round_tables:
            left ^= table.take(right)
            left, right = right, left
        permuted = left << half_bits | right
        result[pending] = permuted
        pending = pending[permuted >= count]
    return torch.from_numpy(result)


def random_key(*parts: int | str) -> int:
    """Returns a non-negative 63-bit random key for a tuple such as (seed, "step", 17)."""
    digest = hashlib.sha256(repr(parts).encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1
