"""The `clipsieve` command. Each module of `clipsieve.commands` adds one subcommand."""

import argparse
import atexit
import ctypes
import gc
import io
import logging
import os
import pkgutil
import platform
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from clipsieve import commands
from clipsieve.errors import ServiceError, UserError, redact
from clipsieve.progress import log

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see `{self.prog} --help`")


class _LogLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looks standard error up each time, since a progress bar swaps it to keep lines above itself.
        print(redact(self.format(record)), file=sys.stderr)


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="clipsieve", description="Pick the image-text pairs worth training on, and train on them.")
    subcommands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for entry in pkgutil.iter_modules(commands.__path__):
        module = import_module(f"{commands.__name__}.{entry.name}")
        subparser = subcommands.add_parser(entry.name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(subparser)
        subparser.set_defaults(main=module.main)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    _tune_process()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pod's locale is often ASCII, and params.yaml is UTF-8
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    handler = _LogLines()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)
    # In a container this is process 1, which the kernel never ends on an unhandled SIGTERM.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        arguments = build_parser().parse_args(argv)
        status = arguments.main(arguments) or 0
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # whoever reads the output, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
        return 128 + signal.SIGPIPE
    except UserError as error:
        return _fail(str(error), 2)
    except (ServiceError, OSError) as error:
        return _fail(f"{error}; finished work is kept, so run again once that is mended", 1)
    except KeyboardInterrupt:
        return _fail("interrupted; finished work is kept", 130)


def _tune_process() -> None:
    """Only here, where the process is ours. Sweeping torch's million objects is two fifths of a short run."""
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)
    if platform.libc_ver()[0] == "glibc":
        # Reuse the memory of large temporaries; by default each is given back, and faulted in again page by page.
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(M_TRIM_THRESHOLD, 512 << 20)


def _fail(message: str, status: int) -> int:
    print("clipsieve:", redact(" ".join(message.splitlines())), file=sys.stderr)
    return status
