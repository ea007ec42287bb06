"""Show what in the workdir no run needs; with --delete, free it."""

import argparse
from contextlib import nullcontext

from clipsieve.commands import add_settings_arguments, read_settings
from clipsieve.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings_arguments(parser)
    parser.add_argument("--delete", action="store_true", help="free what is shown; without this, nothing is changed")
    parser.add_argument("--keep-runs", type=int, metavar="N", help="let go of all runs but the N that were used last")
    parser.add_argument(
        "--keep-days", type=float, metavar="D", help="let go of runs and unfinished work not used for D days"
    )


def main(arguments: argparse.Namespace) -> None:
    from rich.filesize import decimal

    from clipsieve.store.artifacts import Store
    from clipsieve.store.gc import carry_out, plan_sweep
    from clipsieve.store.in_use import alone_in

    if not all(limit is None or limit >= 0 for limit in (arguments.keep_runs, arguments.keep_days)):
        raise UserError("--keep-runs and --keep-days count what stays; give 0 or more")
    store = Store(read_settings(arguments).workdir)
    if not (store.workdir / "locks").is_dir():
        raise UserError(f"no run has used {store.workdir}; name the workdir with -p or -s workdir=PATH")
    with alone_in(store.workdir) if arguments.delete else nullcontext():
        sweep = plan_sweep(store, arguments.keep_runs, arguments.keep_days)
        used, recent, freed = (
            f"{decimal(sum(folder.size for folder in folders))} in {len(folders):,} folders"
            for folders in (sweep.used, sweep.recent, sweep.freed)
        )
        lines = [f"{decimal(folder.size):>10}  {folder.path}" for folder in sweep.freed]
        if sweep.forgotten:
            lines.append(f"Runs to let go: {len(sweep.forgotten)}. MLflow keeps their records and their models.")
        lines.append(f"In use: {used}. Runs kept: {sweep.kept_runs}; --keep-runs or --keep-days lets old ones go.")
        if sweep.recent:
            lines.append(f"Kept for an interrupted run to resume from: {recent}; --keep-days lets that go.")
        print(*lines, sep="\n", flush=True)
        if arguments.delete:
            carry_out(sweep)
            print(f"Freed {freed}.")
        elif sweep.freed or sweep.forgotten:
            print(f"Nothing was changed. Add --delete to free {freed}.")
        else:
            print("There is nothing to free.")
