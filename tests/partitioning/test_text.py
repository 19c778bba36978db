"""Text tables give the right values, or a message that names the cause."""

from pathlib import Path

import numpy as np
import pytest

import sagepipe
from tests.graphs import stored


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(edges, nodes=None, **settings):
    for name, text in {"e": edges, "n": nodes}.items():
        if text is not None:
            Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    sagepipe.partition(edges="e", nodes=["n"] * (nodes is not None), out="g", directed=True, overwrite=True, **settings)
    return stored("g")


@pytest.mark.parametrize(
    "text",
    [
        "1 2\n2 30",
        "# Directed graph\n# FromNodeId\tToNodeId\n1\t2\n2\t30\n",
        "%sym unweighted network\n% 2 3\n  1   2 \n\n#end of the day\n2\t 30\n",
        "#src,dst\n1,2\n2,30\n",
        "dst;src;note\r\n2;1;a,b\r\n30;2;c,d\r\n",
        '"src","dst"\r"1","2"\r"2","30"\r',
        "src, dst\n1, 2\n2, 30\n",
        "Follows,\n,\nsrc,dst\n1,2\n2,30\n",
        ',src,dst,note\n0,1,2,"two\nlines"\n1,2,30,\n',
    ],
)
def test_an_edge_list_alone(text):
    graph = read(text)
    assert (graph["id"], graph["edges"]) == ([1, 2, 30], [(1, 2), (2, 30)])


@pytest.mark.parametrize(
    "ids",
    [
        ["007", "7"],
        [2**53 + 1, 2**63 - 1],
        ["#python", "NA"],
        ["1.0", "1e3"],
        ["+1", "-0"],
        [str(2**64), "0x10"],
        ["true", "0"],
    ],
)
def test_ids_are_never_altered(ids):
    assert read("src,dst\n{},{}\n".format(*ids))["edges"] == [tuple(ids)]
    assert read("src,dst\n", "id\n{}\n{}\n".format(*ids))["id"] == sorted(ids)


def test_integers_match_only_their_own_spelling():
    assert read("src,dst\n7,x\n", "id\n7\nx\n007\n")["edges"] == [("7", "x")]
    with pytest.raises(sagepipe.InputError, match=r"such as '007' in column 'src'.*spell ids alike"):
        read("src,dst\n007,8\n", "id\n7\n8\n")


def test_numbers_lists_booleans_and_missing_values():
    nodes = 'id,x10,x2,v,label\n1,NA,True,"[1, 2]",3.0\n2,1e2,false,[3 4],\n'
    graph = read("1 2", nodes, feature_columns="x*,v")
    np.testing.assert_array_equal(graph["features"], [[1, np.nan, 1, 2], [0, 100, 3, 4]])
    assert graph["label"] == [3, None]


@pytest.mark.parametrize(
    ("edges", "nodes", "message"),
    [
        ("source,target\n1,2\n", None, "no column 'src'. It has: source, target"),
        ("from,to\nann,bo\n", None, "no column 'src'"),
        ("All of our follows\n1,2\n2,3\n", None, "line 1 has 1 columns.*title"),
        ("1,2\n2,3\n3\n", None, "uneven.*Expected 2 columns, got 1"),
        ("1 2\n2 3\n3 4 5\n", None, "expected 2 columns: 3 4 5"),
        ('src,dst\n1,"2\n2,3\n', None, "never closed"),
        ("src,dst\n1,\n", None, "row 1: column 'dst' is null"),
        ("src,dst\n1,2\n".encode("utf-16"), None, "UTF-8"),
        ("src,dst\nJosé,2\n".encode("latin-1"), None, "UTF-8"),
        ("", None, "is empty"),
        ("1 2", "id;features\n1;1,5\n2;2,5\n", "mostly numbers, but '1,5'"),
        ("1 2", "id,features\n1,1\n2,2\n3,?\n", "mostly numbers, but '\\?'"),
        ("1 2", "id,features\n1,1\n2,2\nTotal,3\n", "row of totals"),
        ("1 2", "id,label\n1,0.5\n2,1\n", "fractions"),
        ("1 2", "id,label\n1,-1\n2,1\n", "holds -1"),
        ("1 2", 'id,label\n1,"[0,1,0]"\n2,"[1,1,0]"\n', "a 0 or 1 for every class"),
    ],
)
def test_what_cannot_be_read_is_named(edges, nodes, message):
    with pytest.raises(sagepipe.InputError, match=message):
        read(edges, nodes)


def test_header_says_what_the_first_line_is(capfd):
    assert read("fan,star\nann,bo\n")["id"] == ["ann", "bo", "fan", "star"]
    assert "read as having no header" in capfd.readouterr().err
    assert read("fan,star\nann,bo\n", header="yes", src_column="2", dst_column="1")["edges"] == [("bo", "ann")]


@pytest.mark.parametrize(
    "cells", [("['a b', 'c']", "[]"), ("[a b, c]", "[]"), ("['a b' 'c']", "[]"), ("{a b,c}", "{}")]
)
def test_several_labels_as_pandas_duckdb_numpy_and_postgres_write_them(cells):
    assert read("1 2", 'id,label\n1,"{}"\n2,{}\n3,\n'.format(*cells))["label"] == [["a b", "c"], [], None]


@pytest.mark.parametrize(
    ("edges", "nodes", "warning"),
    [
        ("1 2", "id,label\n1,a\n2,NA\n", "'NA' is taken for a class"),
        ("1 2", "id,label\n1,a\n2,a|b\n", "'a|b' is taken for one class"),
        ("1 2 0.5", None, "To use column 3 as theirs"),
        ("0,1\n5,6\n", None, "read as having no header"),
        ("src,dst\n1.0,2.0\n", None, "spelt as 7.0"),
        ("1 2", "id,features\n" + "".join(f"{n},word{n}\n" for n in range(30)), "nearly all its values differ"),
    ],
)
def test_what_may_be_meant_otherwise_is_warned_of(capfd, edges, nodes, warning):
    read(edges, nodes)
    assert warning in capfd.readouterr().err


def test_no_in_a_settings_file_is_a_word():
    Path("c.yaml").write_text("header: no\nquiet: yes\n")
    assert read("src,dst\n", config="c.yaml")["id"] == ["dst", "src"]
