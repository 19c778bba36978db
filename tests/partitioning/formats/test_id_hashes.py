import numpy as np
import pyarrow as pa
import pytest

from partitioning.formats.id_hashes import HashIndex, hash_ids, shard_of
from partitioning.tables.values import split_by_hash

# Stored graphs depend on these. If one changes, mend the code and not the table.
PINNED = [
    (0, 0xE220A8397B1DCDAF, 21, 0),
    (7, 0x63CBE1E459320DD7, 9, 0),
    (-1, 0xE4D971771B652C20, 21, 0),
    (9223372036854775807, 0x2A67D7552E039EA7, 3, 0),
    ("7", 0x63CBE1E459320DD7, 9, 0),
    ("007", 0x12924138B60BF65C, 1, 0),
    ("", 0xA706DD2F4D197E6F, 15, 0),
    ("a", 0x4346F2387499DB34, 6, 0),
    ("12345abc", 0x3CA61EA19D91E27F, 5, 1),
    ("user-123456789-abcdefgh", 0x178ACFB983F7F507, 2, 1),
    ("nœud", 0xD740045FEE6C2329, 20, 0),
    ("9223372036854775808", 0xCD7EDABCBAFC61BD, 19, 0),
]


@pytest.mark.parametrize(("node", "key", "shard", "split"), PINNED)
def test_keys_shards_and_splits_never_change(node, key, shard, split):
    keys = hash_ids(pa.array([node]))
    assert (keys.tolist(), shard_of(keys, 24).tolist(), split_by_hash(keys).tolist()) == ([key], [shard], [split])


def test_a_key_does_not_depend_on_the_ids_around_it():
    ids, keys = [str(row[0]) for row in PINNED], [row[1] for row in PINNED]
    assert hash_ids(pa.array(["before", *ids, "after"]).slice(1, len(ids))).tolist() == keys


@pytest.mark.parametrize(
    ("kind", "value"),
    [(pa.int8(), -7), (pa.uint32(), 7), (pa.int64(), -(2**63)), (pa.uint64(), 2**64 - 1), (pa.decimal128(38), 10**30)],
)
def test_an_integer_of_any_type_has_the_key_of_its_text(kind, value):
    assert hash_ids(pa.array([value, 1], kind)).tolist() == hash_ids(pa.array([str(value), "1"])).tolist()


def test_ids_that_look_alike_have_different_keys():
    ids = ["7", "007", "+7", "7 ", "7\n", "7.0", "0", "-0", "", "\0", "a", "a\0", str(2**63), str(-(2**63))]
    assert len(set(hash_ids(pa.array(ids)).tolist())) == len(ids)


@pytest.mark.parametrize(
    "keys", [[], [5], [0, 2**64 - 1], [*range(100), 2**63], hash_ids(pa.array(range(999))).tolist()]
)
def test_the_index_finds_what_a_dict_does(keys):
    places = {key: place for place, key in enumerate(sorted(keys))}
    asked = [0, 2**64 - 1, *keys, *(key ^ (1 << bit) for key in keys for bit in range(64))]
    found = HashIndex(np.array(sorted(keys), np.uint64)).find(np.array(asked, np.uint64))
    assert found.tolist() == [places.get(key, -1) for key in asked]
