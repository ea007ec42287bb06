"""MLflow's SQLite database, used directly: importing MLflow takes longer than a cached run."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

FILES_FOLDER = "mlflow"  # beside the database
LOCATION_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def local_path(uri: str) -> Path | None:
    parts = urlsplit(uri)
    return Path(url2pathname(parts.path)) if parts.scheme in ("file", "") else None


def follow_move(database: Path) -> None:
    """Point a database that was moved or copied at the files beside it.

    MLflow records absolute paths, and has no call that changes them.
    """
    if not database.is_file():
        return
    here = database.with_name(FILES_FOLDER)
    with _connection(database) as connection:
        for (location,) in connection.execute("SELECT DISTINCT artifact_location FROM experiments").fetchall():
            former = local_path(location or "")
            if former is None or former == here or former.name != FILES_FOLDER:
                continue
            if here.exists() or not former.exists():  # else the database came alone, and its files stayed behind
                for table, column in LOCATION_COLUMNS:
                    connection.execute(
                        f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                        f"WHERE instr({column} || '/', :old || '/') = 1",
                        {"old": location, "new": here.as_uri()},
                    )


def alias_holder(database: Path, name: str, alias: str) -> tuple[int, str, dict[str, str]] | None:
    """The number, source and tags of the version with this alias, unless its run is marked as deleted."""
    query = """SELECT version, source, key, value FROM registered_model_aliases
               JOIN model_versions USING (name, version) JOIN model_version_tags USING (name, version)
               WHERE name = ? AND alias = ?
               AND run_id NOT IN (SELECT run_uuid FROM runs WHERE lifecycle_stage = 'deleted')"""
    if not database.is_file():
        return None
    rows = []
    with _connection(database) as connection:
        rows = connection.execute(query, (name, alias)).fetchall()
    return (rows[0][0], rows[0][1], {key: value for *_, key, value in rows}) if rows else None


@contextmanager
def _connection(database: Path) -> Iterator[sqlite3.Connection]:
    """One transaction. A fault only ends the block: MLflow then makes the tables, or says what is wrong."""
    with closing(sqlite3.connect(database, timeout=30)) as connection, suppress(sqlite3.Error), connection:
        yield connection
