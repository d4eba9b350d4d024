"""A query's rows, over a connection that cannot write. SQLAlchemy speaks to the database."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

import fsspec
import polars as pl
import pyarrow as pa

from twotower_core.errors import InputError, TwotowerError
from twotower_core.redaction import remember_address
from twotower_features.ingest.sources.complaints import without_cells
from twotower_features.ingest.sources.grid import BATCH_ROWS, NO_ROWS, Grid
from twotower_features.ingest.values.nested import column_of

if TYPE_CHECKING:
    from sqlalchemy import URL, Connection

_ROWS_AT_ONCE = 50_000
_CONNECT_SECONDS = 15
_READ_ONLY = {
    "postgresql": "SET SESSION CHARACTERISTICS AS TRANSACTION READ ONLY",
    "mysql": "SET SESSION TRANSACTION READ ONLY",
    "mariadb": "SET SESSION TRANSACTION READ ONLY",
    "sqlite": "PRAGMA query_only = ON",
}
_OUR_FAULT = (
    r"(?i)authentication|access denied|password|does not exist|unknown database|not a database"
)

_DUCKDB_TABLES = """select
    if(table_schema = 'main', '', table_schema || '.') || table_name,
    if(table_schema = 'main', '', '"' || replace(table_schema, '"', '""') || '".')
        || '"' || replace(table_name, '"', '""') || '"'
    from information_schema.tables order by all"""

# It can reach nothing but its own tables.
DUCKDB_SANDBOX: dict[str, str | bool | int | float | list[str]] = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
}


class TablesError(InputError):
    """A database was named without a query. `tables` maps each of its tables to one."""

    def __init__(self, name: str, tables: dict[str, str]) -> None:
        listed = ", ".join(f"`{each}`" for each in list(tables)[:30]) or "none"
        example = next(iter(tables.values()), "select * from orders")
        super().__init__(
            f"{name} is a database, so give the table's query in `sql`, such as `{example}`. "
            f"Its tables are {listed}."
        )
        self.tables = tables


def is_database_url(path: str) -> bool:
    scheme = re.match(r"([\w+:]+)://", path)
    return bool(scheme and "::" not in scheme[1] and scheme[1] not in fsspec.available_protocols())


def sqlite_grids(path: Path, name: str, sql: str | None) -> Iterator[Grid]:
    return server_grids(f"sqlite:///file:{quote(quote(str(path)))}?mode=ro&uri=true", name, sql)


def server_grids(url: str, name: str, sql: str | None) -> Iterator[Grid]:
    import sqlalchemy

    with _connected(url, name) as connection:
        if not sql:
            tables, quoted = sqlalchemy.inspect(connection), connection.dialect.identifier_preparer
            names = [*tables.get_table_names(), *tables.get_view_names()]
            raise TablesError(name, {each: f"select * from {quoted.quote(each)}" for each in names})
        streaming = connection.execution_options(no_parameters=True, yield_per=_ROWS_AT_ONCE)
        result = streaming.exec_driver_sql(sql)
        if not result.returns_rows:
            raise InputError(f"`sql` must be a query that gives rows of {name}.")
        header, row = list(result.keys()), 1
        yield Grid.of_columns(header, [pl.Series([]) for _ in header], NO_ROWS, "database")
        for rows in result.partitions(_ROWS_AT_ONCE):
            columns = [column_of(values) for values in zip(*rows, strict=True)]
            yield Grid.of_columns(header, columns, row, "database")
            row += len(rows)


def duckdb_grids(path: Path, name: str, sql: str | None) -> Iterator[Grid]:
    """By DuckDB's own client, which hands over whole columns."""
    import duckdb

    try:
        with duckdb.connect(path, read_only=True, config=DUCKDB_SANDBOX) as database:
            if not sql:
                tables = database.sql(_DUCKDB_TABLES).fetchall()
                raise TablesError(name, {each: f"select * from {sql}" for each, sql in tables})
            database.execute("SET TimeZone = 'UTC'")
            if (result := database.sql(sql)) is None:
                raise InputError(f"`sql` must be a query that gives rows of {name}.")
            reader = result.to_arrow_reader(BATCH_ROWS)
            row = 1
            for batch in chain([reader.schema.empty_table()], reader):
                columns = [_from_duckdb(column) for column in batch.columns]
                yield Grid.of_columns(
                    batch.schema.names, columns, row if batch.num_rows else NO_ROWS, "database"
                )
                row += batch.num_rows
    except duckdb.Error as error:
        if "lock" in str(error) and isinstance(error, duckdb.IOException):
            raise TwotowerError(f"Cannot read {name} while another program writes to it.") from None
        raise InputError(f"Cannot query {name}: {duckdb_complaint(error)}") from None


def _from_duckdb(column: pa.Array) -> pl.Series:
    if pa.types.is_interval(column.type):  # polars has no such type. They are mostly times of day.
        spans = column.to_pylist()
        within_a_day = [None if not it or it.months or it.days else it.nanoseconds for it in spans]
        return pl.Series(within_a_day, dtype=pl.Duration("ns"))
    return pl.Series(column)


def quoted_name(column: str) -> str:
    """A column's name in SQL."""
    return '"' + column.replace('"', '""') + '"'


def duckdb_complaint(error: Exception) -> str:
    """DuckDB's reason for a failure. One about the data, and not the SQL, quotes no cell."""
    import duckdb

    about_sql = duckdb.BinderException | duckdb.CatalogException | duckdb.ParserException
    if isinstance(error, about_sql):
        return str(error).partition("\n")[0]
    return f"{without_cells(error)}. Check the types of its columns."


@contextmanager
def _connected(address: str, name: str) -> Iterator[Connection]:
    """A fault of the spec is an `InputError`. Any other may pass, so Airflow tries again."""
    import sqlalchemy
    from sqlalchemy import exc

    url, is_connected = _parsed(address, name), False
    backend = url.get_backend_name()
    waits = backend in ("postgresql", "mysql", "mariadb") and "connect_timeout" not in url.query
    try:
        engine = sqlalchemy.create_engine(
            url,
            poolclass=sqlalchemy.NullPool,
            connect_args={"connect_timeout": _CONNECT_SECONDS} if waits else {},
        )
        with engine.connect() as connection:
            is_connected = True
            if backend in _READ_ONLY:
                connection.exec_driver_sql(_READ_ONLY[backend])
                connection.commit()
            yield connection
    except (ImportError, exc.NoSuchModuleError) as error:
        advice = "the `postgres` extra" if backend == "postgresql" else "its SQLAlchemy driver"
        raise InputError(f"Cannot read {name}: {error}. Install {advice}.") from None
    except exc.DBAPIError as error:
        problem = str(error.orig).partition("\n")[0]
        if isinstance(error, exc.DataError):
            problem = without_cells(problem)
        if url.password and len(url.password) > 2:
            problem = re.sub(rf"\b{re.escape(url.password)}\b", "***", problem)
        if backend == "sqlite":
            may_pass = "locked" in problem
        elif is_connected:
            may_pass = error.connection_invalidated or isinstance(error, exc.OperationalError)
        else:
            may_pass = not re.search(_OUR_FAULT, problem)
        doing = "query" if is_connected else "connect to"
        raise (TwotowerError if may_pass else InputError)(
            f"Cannot {doing} {name}: {problem}"
        ) from None


def _parsed(address: str, name: str) -> URL:
    import sqlalchemy

    remember_address(address)
    try:
        url = sqlalchemy.make_url(re.sub("^postgres://", "postgresql://", address))
    except sqlalchemy.exc.ArgumentError, ValueError:
        url = None
    if url is None or "@" in (url.host or ""):
        raise InputError(
            f"{name} is not a URL such as postgresql://reader:${{PASSWORD}}@host/database. "
            "A password that is given by a variable needs no escapes."
        )
    return url
