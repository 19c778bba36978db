"""What manifests record of a graph's node types and relations. A graph made without types has one of each."""

import re
from dataclasses import dataclass, field

from partitioning.io import InputError, TableSettings, listed

NodeType = str
EdgeType = tuple[NodeType, str, NodeType]
"""DGL's canonical edge type: the type that messages come from, a relation or its reverse, and the type they go to."""
NODE_TYPE = "node"  # this and the next are those of a graph made without types
RELATION = "edge"
EDGE_TYPE: EdgeType = (NODE_TYPE, RELATION, NODE_TYPE)
REVERSE = "rev_"  # before a relation's name, as in PyG

_QUANTITY = re.compile("quantity|qty|units|amount", re.IGNORECASE)


@dataclass(frozen=True)
class TextModel:
    """The model of sentence-transformers that --text-model named."""

    name: str  # on Hugging Face's hub, or the absolute path of a folder
    revision: str  # its commit there, or a digest of the folder's files
    width: int  # of its vectors


@dataclass(frozen=True, kw_only=True)
class NodeSchema:
    """How the tables of one node type were read."""

    tables: TableSettings
    feature_widths: list[int]  # of the first of `tables.feature_columns`
    timestamp_columns: list[str] = field(default_factory=list)  # the rest of those
    column_names: list[dict[str, str]]  # for each table, of the columns that were given by position
    static: bool = False  # the schema says that its table never changes
    entry: str | None = None  # of a schema's `tables`, if it comes from one
    delay: float = 0  # from a version's time until it is visible
    plain_codes: bool = False  # the category 5003.0 was read as 5003, which earlier releases did not do

    @property
    def has_features(self) -> bool:
        """Whether its nodes have numbers, categories, text or dates."""
        return bool(self.tables.feature_columns or self.tables.categorical_columns or self.tables.text_columns)

    @property
    def word_columns(self) -> list[str]:
        """The text columns that a shard stores as they are, to be read word by word. A text model's are numeric."""
        return [name for name in self.tables.text_columns if name not in self.feature_columns]

    @property
    def versioned(self) -> bool:
        """Whether its table has a row for each version of a node."""
        return bool(self.tables.node_time_column)

    @property
    def feature_columns(self) -> dict[str, int]:
        """The numeric feature columns, each with its number of values."""
        return dict(zip(self.tables.feature_columns or (), self.feature_widths, strict=False))


@dataclass(frozen=True, kw_only=True)
class NodeTypeStats(NodeSchema):
    """A node type's schema, with the counts and types that partitioning found."""

    nodes: int
    id_type: str
    label_type: str | None
    split: dict[str, int]
    isolated: int
    shards: int
    inputs: str


@dataclass(frozen=True, kw_only=True)
class RelationSchema:
    """How the table of one relation was read, which decides the directions that messages flow in."""

    tables: TableSettings
    column_names: dict[str, str] = field(default_factory=dict)
    feature_columns: dict[str, int] = field(default_factory=dict)  # the numeric ones, each with its number of values
    # Each with the most values that an edge has. Without a text model, text columns too: their values are words.
    categorical_columns: dict[str, int] = field(default_factory=dict)
    timestamp_columns: list[str] = field(default_factory=list)
    static: bool = False  # the schema says that its edges never change
    entry: str | None = None  # as in `NodeSchema`
    delay: float = 0  # from an edge's time until it is visible: a day, if edges are dated by the day
    plain_codes: bool = False  # as in `NodeSchema`

    @property
    def column_of_each_value(self) -> list[str]:
        """For each of an edge's numeric values, the name of its column."""
        return [name for name, width in self.feature_columns.items() for _ in range(width)]

    @property
    def quantity_place(self) -> int | None:
        """Which of an edge's numeric values is named as a quantity, and so marks a return if it is negative."""
        for place, name in enumerate(self.column_of_each_value):
            if self.feature_columns[name] == 1 and _QUANTITY.search(name):
                return place
        return None

    @property
    def has_features(self) -> bool:
        """Whether its edges have numbers or categories."""
        return bool(self.feature_columns or self.categorical_columns)

    @property
    def has_inputs(self) -> bool:
        """Whether its edges have times or features. Repeats are then kept, since each is an event of its own."""
        return bool(
            self.tables.time_column or self.feature_columns or self.categorical_columns or self.timestamp_columns
        )

    @property
    def ends(self) -> tuple[NodeType, NodeType]:
        """The types of its sources and of its destinations."""
        return self.tables.src_type or NODE_TYPE, self.tables.dst_type or NODE_TYPE

    @property
    def undirected(self) -> bool:
        """Whether each edge is stored in both directions, in one edge set."""
        return self.ends[0] == self.ends[1] and not self.tables.directed and not self.tables.both_directions

    def edge_types(self, name: str) -> list[EdgeType]:
        """Returns the edge type of the relation `name`, and then that of its reverse if that has its own weights."""
        src, dst = self.ends
        if src != dst or self.tables.both_directions:
            return [(src, name, dst), (dst, REVERSE + name, src)]
        return [(src, name, dst)]


@dataclass(frozen=True, kw_only=True)
class RelationStats(RelationSchema):
    """A relation's schema, with the counts that partitioning found."""

    edges: int  # in its own direction, in which an undirected edge counts twice
    split: dict[str, int]  # of those
    dropped: dict[str, int]  # rows, by reason
    inputs: str
    label_type: str | None = None  # this and the next two are set with --edge-label-column
    label_rows: int = 0  # the rows that are kept for their labels, be those null or not
    label_shards: int = 0


def known_name(name: str, known: list[str], flag: str, where: object) -> str:
    """Returns the name of a node type or a relation, and refuses one that is not among those `known` in `where`."""
    if name not in known:
        raise InputError(f"{flag}: {where} has no {name!r}. It has: {listed(known)}.")
    return name


def choose_type(name: NodeType | None, known: list[NodeType], flag: str, where: object) -> NodeType:
    """Returns the node type that a flag names. It may be left out if `where` has only one."""
    if name is None and len(known) > 1:
        raise InputError(f"{where} has several types: {listed(known)}. Choose one with {flag}.")
    if name not in (None, NODE_TYPE) and known == [NODE_TYPE]:
        raise InputError(f"{where} has no types, so there is no {name!r}. Leave {flag} out.")
    return known[0] if name is None else known_name(name, known, flag, where)
