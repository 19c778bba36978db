"""Aliases may save typing in a YAML file, but not stand for more than any job could read."""

import pytest

import sagepipe
from partitioning.io.yaml_files import read_yaml


def nested(first, item, levels=12):
    """Returns a mapping in one line, each of whose values has the one before it nine times."""
    values = [first, *(item.format(", ".join([f"*a{level}"] * 9)) for level in range(levels))]
    return "{" + ", ".join(f"k{level}: &a{level} {value}" for level, value in enumerate(values)) + "}"


@pytest.mark.parametrize(
    "value",
    [nested("[1]", "[{}]"), nested("{x: 1}", "{{<<: [{}]}}"), "&itself {k: *itself}"],
    ids=["lists", "merges", "a cycle"],
)
@pytest.mark.parametrize(
    ("flag", "key"), [("config", "relation-fanouts"), ("config", "layer-options"), ("schema", "edges")]
)
def test_nested_aliases_are_refused(tmp_path, flag, key, value):
    (tmp_path / "file.yaml").write_text(f"{key}: {value}")
    with pytest.raises(sagepipe.InputError, match=r"file\.yaml.*aliases"):
        sagepipe.run(**{flag: tmp_path / "file.yaml"}, out=tmp_path / "out")


def test_they_are_refused_in_a_flag_too(tmp_path):
    with pytest.raises(sagepipe.InputError, match="--layer-options"):
        sagepipe.train(graph=tmp_path, out=tmp_path, layer="dgl.nn:GATConv", layer_options=nested("[1]", "[{}]"))


def test_many_relations_may_share_their_settings(tmp_path):
    columns = [f"column_{number}" for number in range(200)]
    lines = [f"r0: &shared {{path: table_0, edge-feature-columns: [{', '.join(columns)}]}}"]
    lines += [f"r{number}: {{<<: *shared, path: table_{number}}}" for number in range(1, 256)]
    (tmp_path / "file.yaml").write_text("\n".join(lines))
    content = read_yaml(str(tmp_path / "file.yaml"), "--schema", "")
    assert content["r255"] == {"path": "table_255", "edge-feature-columns": columns}
