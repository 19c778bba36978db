"""Says which tables make a graph, and how each is read: from a --schema file, or from --nodes and --edges."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from partitioning.formats.types import NODE_TYPE, RELATION, REVERSE, NodeType, RelationSchema
from partitioning.io import Flag, InputError, TableSettings, listed, log
from partitioning.io.storage import absolute
from partitioning.schema.database import SPELLINGS, Database
from partitioning.schema.entries import Static, check_name, read_keys, resolved

MAX_TYPES = 256  # of node types, and of relations
ONLY_RELATION = "to"  # the name of the relation of --src-type and --dst-type
_OF_TEXT = ["header", "separator", "quoting"]
_OF_NODES = ["id-column", "row-number-ids", "first-row-number", "feature-columns", "categorical-columns"]
_OF_EDGES = ["src-type", "dst-type", "src-column", "dst-column", "weight-column", "edge-split-column"]
_OF_EDGES += ["time-column", "edge-label-column", "edge-feature-columns", "edge-categorical-columns", "text-columns"]
_KEYS = {
    "nodes": ["path", *_OF_NODES, "text-columns", "label-column", "split-column", "time-column", "static", *_OF_TEXT],
    "edges": ["path", *_OF_EDGES, "directed", "both-directions", "max-dangling", "static", *_OF_TEXT],
}
# What messages about a schema's entry call each setting.
_SPELLINGS = {key.replace("-", "_"): f"`{key}`" for keys in _KEYS.values() for key in keys}
_SPELLINGS |= {"nodes": "`path`", "node_time_column": "`time-column`", "edge_text_columns": "`text-columns`"}
EXAMPLE = "edges: {bought: {path: orders, src-type: user, dst-type: item}}"


@dataclass(frozen=True)
class Source:
    """The tables of one node type, of which there may be none, or the table of one relation."""

    urls: list[str]
    settings: TableSettings
    where: str | None = None  # the schema's file and key
    keys: dict[str, Any] = field(default_factory=dict)  # those settings that the schema itself gives
    static: bool = False  # the schema says that the table never changes
    table: str | None = None  # the entry of `tables` that it comes from
    is_shortcut: bool = False  # it leads from a question's events straight to its entity

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Makes an input error of the block name the schema's entry, and speak of its keys and not of flags."""
        try:
            yield
        except InputError as error:
            if not self.where:
                raise
            raise error.within(self.where, SPELLINGS if self.table else _SPELLINGS) from None


@dataclass(frozen=True)
class Schema:
    """The node types and relations of a graph that is yet to be made."""

    typed: bool
    nodes: dict[NodeType, Source]
    edges: dict[str, Source]
    database: Database | None = None  # the `tables` that those stand for

    @classmethod
    def from_flags(cls, node_urls: Sequence[str], edges_url: str, flags: TableSettings) -> Self:
        """Returns the schema of one relation, which has types only with --src-type and --dst-type."""
        nodes = Source(list(dict.fromkeys(map(absolute, node_urls))), flags)
        edges = Source([absolute(edges_url)], flags)
        if flags.src_type is None and flags.dst_type is None:
            return cls(False, {NODE_TYPE: nodes}, {RELATION: edges})
        src, dst = _check_relation(flags)
        if nodes.urls and src != dst:
            raise InputError(f"--nodes cannot say if its table is of {src} or of {dst}. Name the tables in a --schema.")
        return cls(True, dict.fromkeys(sorted([src, dst]), nodes), {ONLY_RELATION: edges}).checked("--dst-type")

    @classmethod
    def from_content(cls, url: str, content: dict[Any, Any], flags: TableSettings) -> Self:
        """Reads the `nodes` and `edges` of the file at `url`."""
        nodes = _read_sources(url, "nodes", content.get("nodes") or {}, flags)
        edges = _read_sources(url, "edges", content.get("edges") or {}, flags)
        if not edges:
            raise InputError(f"{url} has no relation under the key 'edges'. Add one, as in `{EXAMPLE}`.")
        ends = set[NodeType]()
        for name, source in edges.items():
            with source.explaining():
                if len(source.urls) != 1:
                    raise InputError("A relation needs the key `path`, with one file, folder or glob.")
                if name.startswith(REVERSE) and name.removeprefix(REVERSE) in edges:
                    raise InputError("That is the name of another relation's reverse, which needs no table. Rename it.")
                ends.update(_check_relation(source.settings))
        for name in sorted(nodes.keys() - ends):
            raise InputError(
                f"{url}, nodes.{name}: no relation has this type as its `src-type` or `dst-type`. They name: "
                f"{listed(sorted(ends))}. Fix the spelling, or remove the entry."
            )
        nodes = {name: nodes.get(name) or Source([], TableSettings(), f"{url}, type {name}") for name in sorted(ends)}
        return cls(True, nodes, dict(sorted(edges.items()))).checked(url)

    def checked(self, where: str) -> Self:
        """Refuses too many types or relations, and names that would be one folder on some file systems."""
        for kind, names in {"types": list(self.nodes), "relations": list(self.edges)}.items():
            if len(names) > MAX_TYPES:
                raise InputError(f"{where} has {len(names):,} {kind}, and the limit is {MAX_TYPES}. Merge some.")
            folded = [name.casefold() for name in names]
            alike = [name for name in names if folded.count(name.casefold()) > 1]
            if alike:
                raise InputError(f"{where}: the {kind} {listed(alike)} differ only in letter case. Spell them alike.")
        return self

    def ends(self, relation: str) -> tuple[NodeType, NodeType]:
        """Returns the types of a relation's sources and of its destinations."""
        return RelationSchema(tables=self.edges[relation].settings).ends

    @property
    def keys(self) -> dict[str, Any]:
        """All that a schema's file says, but for its paths."""
        sources = [*self.nodes.items(), *self.edges.items()]
        return {
            f"{number} {name}": source.keys | ({"static": True} if source.static else {})
            for number, (name, source) in enumerate(sources)
            if source.where
        }


def _check_relation(settings: TableSettings) -> tuple[NodeType, NodeType]:
    """Returns the types of a relation's two ends, both of which must be given."""
    src = settings.src_type
    dst = settings.dst_type
    if src is None or dst is None:
        raise InputError("A relation between types needs ", Flag("src_type" if src is None else "dst_type"), " too.")
    check_name(src, Flag("src_type"))
    check_name(dst, Flag("dst_type"))
    if src != dst and settings.directed:
        log.warning("Edges from %s to %s are followed both ways. `directed` applies only within one type.", src, dst)
    return src, dst


def _read_sources(url: str, section: str, entries: Any, flags: TableSettings) -> dict[str, Source]:
    """Reads the entries under `nodes` or `edges`."""
    if not isinstance(entries, dict):
        raise InputError(f"{url}: the key '{section}' must map names to their settings, as in `{EXAMPLE}`.")
    sources = {}
    for name, entry in entries.items():
        check_name(name, f"{url}, {section}")
        source = Source([], flags, f"{url}, {section}.{name}")
        with source.explaining():
            keys = read_keys(section, entry or {}, _KEYS[section])
            paths = keys.pop("path", None) or []
            urls = [resolved(url, path) for path in (paths if isinstance(paths, list) else [paths])]
            static = Static(static=keys.pop("static", False)).static
            if section == "nodes" and "time_column" in keys:
                keys["node_time_column"] = keys.pop("time_column")
            if section == "edges" and "text_columns" in keys:
                keys["edge_text_columns"] = keys.pop("text_columns")
            sources[name] = Source(list(dict.fromkeys(urls)), replace(flags, **keys), source.where, keys, static)
    return sources
