"""Write every pair of the pool to a table, with its origin, caption, columns, scores, fate and reason."""

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path

from clipsieve.commands import add_settings_arguments, read_settings
from clipsieve.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings_arguments(parser)
    formats = "a .parquet, .csv, .tsv or .jsonl file"
    parser.add_argument("-o", "--out", type=Path, required=True, metavar="FILE", help=formats)


def main(arguments: argparse.Namespace) -> None:
    import pyarrow as pa

    from clipsieve.io.files import list_files
    from clipsieve.io.table_files import require_table_name, write_table
    from clipsieve.stages.job import Job
    from clipsieve.stages.pairs import pairs_of

    settings, out = read_settings(arguments), arguments.out.expanduser()
    require_table_name(out)
    inputs = settings.select.decisions, settings.select.extend, settings.pool.path, settings.target.path
    files = (file for path in inputs if path for file in list_files(path) if not file.is_remote)
    if out.exists() and any(out.samefile(file.path) for file in files):
        raise UserError(f"{out} is an input of this run; name another file")
    with redirect_stdout(sys.stderr):
        table = pairs_of(Job(settings))
    # Viewers pass over Arrow's dictionary columns, and Parquet stores repeated text as compactly without them.
    plain = (it.with_type(it.type.value_type) if pa.types.is_dictionary(it.type) else it for it in table.schema)
    write_table(table.cast(pa.schema(plain, table.schema.metadata)), out)
    print(f"{len(table):,} pairs, in {out}")
