"""A DuckDB session that sees only the rows that it is handed. It has no files, no network and no extensions."""

import contextlib
import errno
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from partitioning.io import InputError
from partitioning.io.machine import machine_memory

_ROWS_AT_ONCE = 1 << 17
_SHARE_OF_MEMORY = 0.25  # beyond which it spills


class SqlError(InputError):
    """DuckDB has refused a statement, or one of the values in it."""


def quoted(name: str) -> str:
    """Returns any text as an identifier of SQL."""
    return '"' + name.replace('"', '""') + '"'


class Session:
    """An open connection. `open_session` makes one."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection

    def run(self, statement: str, *values: Any) -> list[tuple[Any, ...]]:
        """Runs a statement with `values` for its question marks, and returns all rows."""
        with _translated():
            return list(self._connection.execute(statement, values).fetchall())

    def value(self, query: str, *values: Any) -> Any:
        return self.run(query, *values)[0][0]

    def schema_of(self, query: str) -> pa.Schema:
        with _translated():
            return self._connection.sql(query).limit(0).to_arrow_table().schema

    def batches(self, query: str) -> Iterator[pa.RecordBatch]:
        """Streams the rows of a query. No other may run meanwhile."""
        with _translated():
            yield from self._connection.sql(query).to_arrow_reader(_ROWS_AT_ONCE)

    def load(self, name: str, pieces: Iterable[pa.Table]) -> None:
        """Makes a table of one or more `pieces`, of which only one is in memory at a time."""
        statement = f"CREATE OR REPLACE TABLE {name} AS SELECT * FROM piece"
        for piece in pieces:
            with _translated():
                self._connection.register("piece", piece)
            self.run(statement)
            self._connection.unregister("piece")
            statement = f"INSERT INTO {name} SELECT * FROM piece"


@contextlib.contextmanager
def open_session() -> Iterator[Session]:
    """Yields a session that spills to a private folder. It has one thread, so a sum is always taken in one order."""
    import duckdb

    with tempfile.TemporaryDirectory(prefix="sagepipe-") as folder:
        config: dict[str, Any] = {
            "temp_directory": folder,
            "memory_limit": f"{int(_SHARE_OF_MEMORY * machine_memory())}B",
            "threads": 1,
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
        }
        with duckdb.connect(config=config) as connection:
            connection.execute("SET TimeZone = 'UTC'")
            connection.execute("SET enable_progress_bar = false")
            connection.execute("SET enable_external_access = false")
            connection.execute("SET lock_configuration = true")
            yield Session(connection)


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    import duckdb

    try:
        yield
    except duckdb.OutOfMemoryException as error:
        raise MemoryError(str(error).splitlines()[0]) from None
    except duckdb.IOException as error:
        code = errno.ENOSPC if "No space" in str(error) else errno.EIO
        raise OSError(code, str(error), tempfile.gettempdir()) from None
    except duckdb.Error as error:
        raise SqlError(str(error).splitlines()[0].rstrip(".")) from None
