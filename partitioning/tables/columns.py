"""Decides which columns of the tables play which role, and with what type, once for all their files."""

from dataclasses import dataclass, field, replace

import pyarrow as pa

from partitioning.formats.times import TimeKind
from partitioning.io import Flag, InputError, TableSettings, listed
from partitioning.tables.features import (
    EDGE_FEATURES,
    NODE_FEATURES,
    FeatureColumns,
    feature_columns,
    refuse_unreadable_numbers,
)
from partitioning.tables.finding import (
    OR_ROW_NUMBERS,
    expand_names,
    has_column,
    optional_column,
    table_with,
    time_kind,
    types_of,
)
from partitioning.tables.fragments import ReadOptions
from partitioning.tables.id_types import IdColumn, common_id_type
from partitioning.tables.labels import label_type
from partitioning.tables.splits import MASKS, SplitColumns, find_split
from partitioning.tables.table import Table
from partitioning.tables.types import PERIOD, has_mark, is_number


@dataclass(frozen=True, kw_only=True)
class NodeColumns(FeatureColumns):
    """The roles and types of the columns of one node table, or of several that are joined on the id."""

    id: str
    id_type: pa.DataType
    label: str | None = None
    label_type: pa.DataType | None = None
    split: SplitColumns = field(default_factory=SplitColumns)
    labels_needed: bool = True  # or else those that would be refused are left out
    time: str | None = None  # if the table holds versions
    time_kind: TimeKind | None = None

    @property
    def names(self) -> list[str]:
        roles = filter(None, [self.label, self.time])
        return list(dict.fromkeys([self.id, *self.feature_names, *roles, *self.split.names]))

    def within(self, table: Table) -> "NodeColumns":
        """Returns just the columns that one of the joined tables has."""
        label = self.label if self.label and has_column(table, self.label) else None
        return replace(self, **self.features_within(table), label=label, split=self.split.within(table))


@dataclass(frozen=True, kw_only=True)
class EdgeColumns(FeatureColumns):
    """The roles of the edge table's columns."""

    src: str
    dst: str
    weight: str | None
    split: SplitColumns
    time: str | None
    time_kind: TimeKind | None  # None if the table has no rows
    label: str | None = None
    label_type: pa.DataType | None = None  # None if it is null in every row, or if a model needs only which are

    @property
    def names(self) -> list[str]:
        roles = filter(None, [self.weight, *self.split.names, self.time, self.label])
        return list(dict.fromkeys([self.src, self.dst, *roles, *self.feature_names]))


def node_read_options(settings: TableSettings, trained: FeatureColumns | None = None) -> ReadOptions:
    """Returns what the reader of a node table must know before it has seen the columns."""
    time = filter(None, [settings.node_time_column])
    return replace(
        _read_options((settings.id_column,), settings),
        verbatim=(settings.split_column or "split", *settings.text_columns),
        categories=(*settings.categorical_columns, *(trained.categories if trained else ())),
        others=(*(settings.feature_columns or ["features"]), *MASKS, settings.label_column or "label", *time),
        label="label" if settings.label_column is None else settings.label_column,
        first_id=settings.first_row_number if settings.row_number_ids else None,
        index_may_be_id=True,
    )


def edge_read_options(settings: TableSettings, trained: FeatureColumns | None = None) -> ReadOptions:
    """Returns what the reader of the edge table must know before it has seen the columns."""
    others = [settings.weight_column or "weight", settings.time_column, *settings.edge_feature_columns]
    texts = [*settings.edge_text_columns, *settings.text_columns]
    return replace(
        _read_options((settings.src_column, settings.dst_column), settings),
        verbatim=tuple(filter(None, [settings.edge_split_column, *texts])),
        categories=(*settings.edge_categorical_columns, *(trained.categories if trained else ())),
        others=tuple(filter(None, others)),
        label=settings.edge_label_column or "",
    )


def _read_options(id_columns: tuple[str, ...], settings: TableSettings) -> ReadOptions:
    return ReadOptions(id_columns, header=settings.header, separator=settings.separator, quoting=settings.quoting)


def _feature_names(
    tables: list[Table], given: list[str], roles: list[str], trained: FeatureColumns | None
) -> list[str]:
    """Expands patterns and ranges. A pattern never takes a column that has a role, nor one that training lacked."""
    taken = {table.fragments[0].find(name) for name in roles for table in tables}
    names = expand_names(tables, given, taken)
    named = set(given)
    return [name for name in names if trained is None or name in named or trained.only(name).feature_names]


def node_columns(
    tables: list[Table], settings: TableSettings, task: str | None, trained: FeatureColumns | None = None
) -> NodeColumns:
    """Finds the id, features, label and split in the node tables, and refuses a missing or mistyped one.

    Args:
        tables: One node type's tables, which are joined on the id.
        settings: The flags, or a schema's keys, that name the columns.
        task: That of --task, which decides whether whole numbers are classes.
        trained: The kinds that the features had for the model that is to read them.
    """
    for table in tables:
        if not table.rows:
            raise InputError(f"{table.url} has no rows. A graph needs at least one node.")
    if settings.row_number_ids and len({table.rows for table in tables}) > 1:
        counts = " and ".join(f"{table.url} {table.rows:,}" for table in tables)
        raise InputError(
            *("With ", Flag("row_number_ids"), f", node tables need the same number of rows. They have: {counts}.")
        )
    id_type = common_id_type([IdColumn(table, settings.id_column, Flag("id_column")) for table in tables])
    label = optional_column(tables, settings.label_column, "label")
    kind_of_label = label_type(table_with(tables, label), label, Flag("label_column"), task) if label else None
    given = settings.feature_columns
    if given is None:
        given = ["features"] if optional_column(tables, None, "features") else []

    roles = [settings.id_column, label or "label", *filter(None, [settings.node_time_column])]
    named_split = optional_column(tables, settings.split_column, "split") or settings.split_column
    named = [*roles, *given, *settings.categorical_columns, *settings.text_columns]
    split = find_split(tables, named_split, Flag("split_column"), named)
    roles += split.names or ["split", *MASKS]
    categorical = _feature_names(tables, list(settings.categorical_columns), roles, trained)
    texts = _feature_names(tables, list(settings.text_columns), roles, trained)
    names = list(dict.fromkeys([*_feature_names(tables, list(given), roles, trained), *categorical, *texts]))
    for name in names:
        flag = NODE_FEATURES.text_flag if name in texts else NODE_FEATURES.flag
        _refuse_second_role(table_with(tables, name), name, flag, label, settings.id_column)
    return NodeColumns(
        **vars(feature_columns(tables, names, categorical, texts, NODE_FEATURES, trained)),
        id=settings.id_column,
        id_type=id_type,
        label=label if kind_of_label else None,
        label_type=kind_of_label,
        split=split,
        time=settings.node_time_column or None,
        time_kind=_version_kind(tables, settings),
    )


def _refuse_second_role(table: Table, feature: str, flag: Flag, label: str | None, id_column: str) -> None:
    """Refuses a feature that is the label, or that is the id only because a table without a header has none."""
    first = table.fragments[0]
    own_name = first.find(feature)
    if label and own_name and own_name == first.find(label):
        raise InputError(f"Column '{label}' is both the label and a feature. Take it out of ", flag, ".")
    if not first.named and own_name == first.find(id_column) == "1":
        raise InputError(f"{table.url}: column 1 is both the id and a feature.", *OR_ROW_NUMBERS)


def _version_kind(tables: list[Table], settings: TableSettings) -> TimeKind | None:
    """Returns the kind of the times of a node table's versions, if it holds any."""
    if not settings.node_time_column:
        return None
    flag = Flag("node_time_column")
    if len(tables) > 1:
        urls = listed([table.url for table in tables])
        raise InputError(
            *("With ", flag, f" a type has one node table, and these are {urls}."),
            advice="Join them into one, with a row for each id and time.",
        )
    if settings.row_number_ids:
        raise InputError(
            "With ", flag, " an id has many rows, so ids cannot be row numbers. Give ", Flag("id_column"), "."
        )
    return row_time_kind(tables[0], settings.node_time_column, flag)


def row_time_kind(table: Table, name: str, flag: Flag) -> TimeKind:
    """Refuses periods, since a month's row would be visible from the month's start."""
    kind = time_kind(table, name, flag)
    fragment = table.fragments[0]
    if has_mark(fragment.schema.field(fragment.find(name)), PERIOD):
        raise InputError(
            *(f"Column '{name}' holds periods, and ", flag, " needs the time from which each row was known."),
            advice="For a row that sums up its period, convert the column with `.dt.end_time`.",
        )
    return kind


def columns_of_ends(ends: list[IdColumn], settings: TableSettings) -> NodeColumns:
    """Returns the node columns of a type with no node table, whose nodes are the ids in some `ends` of edges."""
    roles = filter(None, [settings.label_column, settings.node_time_column])
    named = [*(settings.feature_columns or []), *settings.categorical_columns, *roles]
    no_table = "there is no node table. Give one with ", Flag("nodes"), "."
    if named:
        raise InputError(f"Column '{named[0]}' is needed, and ", *no_table)
    if settings.text_columns:
        missing = f" names '{settings.text_columns[0]}', which the edge table lacks, and "
        raise InputError(Flag("text_columns"), missing, *no_table)
    if settings.row_number_ids:
        raise InputError(Flag("row_number_ids"), " numbers the rows of a node table, and ", *no_table)
    filled = [end for end in ends if end.table.rows]
    if not filled:
        raise InputError(
            f"{ends[0].table.url} has no rows, and there is no node table. A graph needs at least one node."
        )
    spans_tables = len({end.table.url for end in filled}) > 1  # `edge_columns` has checked each table by itself
    return NodeColumns(id=settings.id_column, id_type=common_id_type(filled, check_spelling=spans_tables))


def end_columns(table: Table, settings: TableSettings) -> tuple[IdColumn, IdColumn]:
    """Returns the columns of an edge table's sources and destinations."""
    src = IdColumn(table, settings.src_column, Flag("src_column"))
    dst = IdColumn(table, settings.dst_column, Flag("dst_column"))
    return src, dst


def edge_columns(
    table: Table, settings: TableSettings, trained: FeatureColumns | None = None, task: str | None = None
) -> EdgeColumns:
    """Finds the columns of each role in the edge table, and refuses a missing or mistyped one."""
    if settings.src_column.casefold() == settings.dst_column.casefold():
        raise InputError(
            Flag("src_column"), " and ", Flag("dst_column"), f" are both '{settings.src_column}'. Name two columns."
        )
    if table.rows:
        src, dst = end_columns(table, settings)
        if settings.src_type == settings.dst_type:
            common_id_type([src, dst])
        else:
            common_id_type([src])
            common_id_type([dst])
        if settings.weight_column:
            refuse_unreadable_numbers(table, settings.weight_column)
            types_of(table, settings.weight_column, Flag("weight_column"), is_number, "numbers")
    time = settings.time_column or None
    label = settings.edge_label_column or None
    kind_of_label = None
    if label and trained is None and table.rows:
        kind_of_label = label_type(table, label, Flag("edge_label_column"), task)
    elif label and not has_column(table, label):  # a model's later tables need no labels
        label = None
    roles = list(filter(None, [settings.src_column, settings.dst_column, time, label]))
    split = SplitColumns(words=settings.edge_split_column or None)
    if table.rows and (settings.edge_split_column or trained is None):  # a model's later tables are seen whole
        named = [
            *roles,
            *settings.edge_feature_columns,
            *settings.edge_categorical_columns,
            *settings.edge_text_columns,
        ]
        split = find_split([table], settings.edge_split_column, Flag("edge_split_column"), named)
    roles += split.names
    given = _feature_names([table], list(settings.edge_feature_columns), roles, trained)
    categorical = _feature_names([table], list(settings.edge_categorical_columns), roles, trained)
    texts = _feature_names([table], list(settings.edge_text_columns), roles, trained)
    names = list(dict.fromkeys([*given, *categorical, *texts]))
    return EdgeColumns(
        **vars(feature_columns([table], names, categorical, texts, EDGE_FEATURES, trained)),
        src=settings.src_column,
        dst=settings.dst_column,
        weight=settings.weight_column or None,
        split=split,
        time=time,
        time_kind=row_time_kind(table, time, Flag("time_column")) if time and table.rows else None,
        label=label,
        label_type=kind_of_label,
    )
