"""Says which tables make a graph, and how each is read: from a --schema file, or from --nodes and --edges."""

import contextlib
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from partitioning.formats.types import NODE_TYPE, RELATION, REVERSE, NodeType, RelationSchema
from partitioning.io import Flag, InputError, Settings, TableSettings, is_local, listed, log, setting
from partitioning.io.errors import suggestion
from partitioning.io.storage import absolute

MAX_TYPES = 256  # of node types, and of relations
ONLY_RELATION = "to"  # the name of the relation of --src-type and --dst-type
_OF_TEXT = ["header", "separator", "quoting"]
_OF_NODES = ["id-column", "row-number-ids", "first-row-number", "feature-columns", "categorical-columns"]
_OF_EDGES = ["src-type", "dst-type", "src-column", "dst-column", "weight-column", "edge-split-column"]
_OF_EDGES += ["time-column", "edge-feature-columns", "edge-categorical-columns", "text-columns"]
_KEYS = {
    "nodes": ["path", *_OF_NODES, "text-columns", "label-column", "split-column", "time-column", "static", *_OF_TEXT],
    "edges": ["path", *_OF_EDGES, "directed", "both-directions", "max-dangling", "static", *_OF_TEXT],
}
# What messages about a schema's entry call each setting.
_SPELLINGS = {key.replace("-", "_"): f"`{key}`" for keys in _KEYS.values() for key in keys}
_SPELLINGS |= {"nodes": "`path`", "node_time_column": "`time-column`", "edge_text_columns": "`text-columns`"}
_EXAMPLE = "edges: {bought: {path: orders, src-type: user, dst-type: item}}"
_NAME = re.compile(r"\w[\w-]{0,63}")


class _Static(Settings):
    """Reads the key `static` as a flag's value is read."""

    static: bool = setting("The table never changes.")


@dataclass(frozen=True)
class Source:
    """The tables of one node type, of which there may be none, or the table of one relation."""

    urls: list[str]
    settings: TableSettings
    where: str | None = None  # the schema's file and key
    keys: dict[str, Any] = field(default_factory=dict)  # those settings that the schema itself gives
    static: bool = False  # the schema says that the table never changes

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Makes an input error of the block name the schema's entry, and speak of its keys and not of flags."""
        try:
            yield
        except InputError as error:
            if not self.where:
                raise
            raise error.within(self.where, _SPELLINGS) from None


@dataclass(frozen=True)
class Schema:
    """The node types and relations of a graph that is yet to be made."""

    typed: bool
    nodes: dict[NodeType, Source]
    edges: dict[str, Source]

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
        return cls(True, dict.fromkeys(sorted([src, dst]), nodes), {ONLY_RELATION: edges})._checked("--dst-type")

    @classmethod
    def from_file(cls, url: str, flags: TableSettings) -> Self:
        """Reads a --schema. Where an entry lacks a key, the flag of that name counts."""
        from partitioning.io.yaml_files import read_yaml  # a run from flags needs no YAML

        url = absolute(url)
        content = read_yaml(url, "--schema", _EXAMPLE)
        for key in content.keys() - _KEYS:
            raise InputError(
                f"{url}: '{key}' is no key of a schema. {suggestion(str(key), _KEYS, 'It has nodes and edges.')}"
            )
        nodes = _read_sources(url, "nodes", content.get("nodes") or {}, flags)
        edges = _read_sources(url, "edges", content.get("edges") or {}, flags)
        if not edges:
            raise InputError(f"{url} has no relation under the key 'edges'. Add one, as in `{_EXAMPLE}`.")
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
                f"{listed(sorted(ends))}. Mend the spelling, or remove the entry."
            )
        nodes = {name: nodes.get(name) or Source([], TableSettings(), f"{url}, type {name}") for name in sorted(ends)}
        return cls(True, nodes, dict(sorted(edges.items())))._checked(url)

    def _checked(self, where: str) -> Self:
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
    _check_name(src, Flag("src_type"))
    _check_name(dst, Flag("dst_type"))
    if src != dst and settings.directed:
        log.warning("Edges from %s to %s are followed both ways. `directed` applies only within one type.", src, dst)
    return src, dst


def _check_name(name: object, where: str | Flag) -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise InputError(where, f": a name has up to 64 letters, digits, _ and -, so {name!r} is none. Rename it.")


def _read_sources(url: str, section: str, entries: Any, flags: TableSettings) -> dict[str, Source]:
    """Reads the entries under `nodes` or `edges`."""
    if not isinstance(entries, dict):
        raise InputError(f"{url}: the key '{section}' must map names to their settings, as in `{_EXAMPLE}`.")
    sources = {}
    for name, entry in entries.items():
        _check_name(name, f"{url}, {section}")
        source = Source([], flags, f"{url}, {section}.{name}")
        with source.explaining():
            keys = _read_keys(section, entry or {})
            paths = keys.pop("path", None) or []
            urls = [_resolved(url, path) for path in (paths if isinstance(paths, list) else [paths])]
            static = _Static(static=keys.pop("static", False)).static
            if section == "nodes" and "time_column" in keys:
                keys["node_time_column"] = keys.pop("time_column")
            if section == "edges" and "text_columns" in keys:
                keys["edge_text_columns"] = keys.pop("text_columns")
            sources[name] = Source(list(dict.fromkeys(urls)), replace(flags, **keys), source.where, keys, static)
    return sources


def _read_keys(section: str, entry: Any) -> dict[str, Any]:
    """Returns an entry's values by the names of their settings."""
    if not isinstance(entry, dict):
        raise InputError("This must map keys to values, as in {path: my_table}.")
    known = _KEYS[section]
    for key in (str(key).replace("_", "-") for key in entry):
        if key == "fanouts":
            raise InputError("'fanouts' belong to a model. Give them to `train`, with --relation-fanouts.")
        if key not in known:
            advice = suggestion(key, known, f"They are: {listed(known)}.")
            raise InputError(f"'{key}' is no key of {section}. {advice}")
    return {key.replace("-", "_"): value for key, value in entry.items()}


def _resolved(schema_url: str, path: Any) -> str:
    """Returns the URL of a table whose path may be relative to the schema."""
    if not isinstance(path, str) or not path:
        raise InputError("`path` must be a file, a folder or a glob.")
    if not is_local(path) or path.startswith(("/", "~", "file://")):
        return absolute(path)
    scheme, separator, rest = schema_url.rpartition("://")
    return scheme + separator + posixpath.normpath(posixpath.join(posixpath.dirname(rest), path))
