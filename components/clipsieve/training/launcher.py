"""Runs a function on several ranks of this machine. torchelastic starts them, and ends the rest when one fails.

The ranks meet through a file, since the store of torchrun's own rendezvous listens on every network interface. They are
commands and not `multiprocessing` children, which would run the caller's script again.
"""

import logging
import os
import pickle
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

import torch
from torch.distributed.elastic import multiprocessing as elastic

from clipsieve.errors import ServiceError, UserError, redact
from clipsieve.hardware import fast_arithmetic
from clipsieve.progress import log
from clipsieve.store.artifacts import Summary
from clipsieve.training.checkpoints import STOP_SIGNALS, exit_for, handling_stop_signals
from clipsieve.training.process_group import TIMEOUT, ProcessGroup, join_process_group


def launch(work: Callable[[ProcessGroup], Summary], world_size: int) -> Summary:
    """Rank 0's result, or the error of the rank that failed first. `work` must be fit to pickle."""
    threads = os.environ.get("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // world_size)))
    shared = {"WORLD_SIZE": str(world_size), "OMP_NUM_THREADS": threads}
    environments = {rank: shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(world_size)}
    elastic.api.logger.setLevel(logging.CRITICAL)  # a failure gets one message, which is ours
    # torchelastic sets handlers for good. By default it takes SIGHUP too, which would undo nohup.
    os.environ["TORCHELASTIC_SIGNALS_TO_HANDLE"] = ",".join(number.name for number in STOP_SIGNALS)
    with tempfile.TemporaryDirectory() as name, handling_stop_signals(signal.default_int_handler):
        folder = Path(name)
        (folder / "work").write_bytes(pickle.dumps((work, log.getEffectiveLevel(), os.getpid())))
        commands = dict.fromkeys(environments, ("-m", __name__, name))
        logs = elastic.DefaultLogsSpecs(name, redirects=elastic.Std.OUT)
        with closing(elastic.start_processes("train", sys.executable, commands, environments, logs)) as ranks:
            try:
                outcome = ranks.wait(period=0.1)
            except elastic.SignalException as stop:
                ranks.close(stop.sigval, TIMEOUT.seconds)  # they finish their step, and write a checkpoint
                raise exit_for(stop.sigval) from None
        if (folder / "error").exists():
            raise pickle.loads((folder / "error").read_bytes())
        if outcome and outcome.is_failed():
            statuses = ", ".join(f"rank {rank}: {failure.exitcode}" for rank, failure in outcome.failures.items())
            raise ServiceError(f"a training process failed to start or was killed (exit status of {statuses})")
        return pickle.loads((folder / "result-0").read_bytes())


def _run_rank(folder: Path) -> None:
    # A rank has a session of its own, and would train on after its launcher was killed.
    torch.multiprocessing._prctl_pr_set_pdeathsig(signal.SIGTERM)  # type: ignore[attr-defined]
    work, log_level, launcher = pickle.loads((folder / "work").read_bytes())
    if os.getppid() != launcher:
        return
    with join_process_group((folder / "rendezvous").as_uri()) as group, fast_arithmetic():
        logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
        log.setLevel(log_level if group.rank == 0 else logging.WARNING)
        try:
            (folder / f"result-{group.rank}").write_bytes(pickle.dumps(work(group)))
        except Exception as error:
            if not isinstance(error, UserError | ServiceError | OSError):
                print(redact(traceback.format_exc()), file=sys.stderr)
                error = ServiceError(f"training process {group.rank} failed ({error!r:.200})")
            # Before the group is left, which makes the others fail too. A link appears whole, and only the first wins.
            (mine := folder / f"error-{group.rank}").write_bytes(pickle.dumps(error))
            with suppress(FileExistsError):
                (folder / "error").hardlink_to(mine)
            sys.exit(1)


if __name__ == "__main__":
    try:
        _run_rank(Path(sys.argv[1]))
    except KeyboardInterrupt:  # the launcher reports it
        sys.exit(128 + signal.SIGINT)
    # A native thread that outlives the interpreter's shutdown can abort the process. That would count as a failure,
    # and end rank 0 while it still writes the model. Everything is on disk by now, so the shutdown is skipped.
    sys.stderr.flush()
    os._exit(0)
