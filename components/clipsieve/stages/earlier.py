"""For `select`: the earlier subset that `select.extend` names."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

from clipsieve.errors import UserError
from clipsieve.io.files import File, absolute, find_file
from clipsieve.io.tables import as_text, open_table
from clipsieve.versioning.dvc_project import open_project
from clipsieve.versioning.subset_versions import fetched, find_version

if TYPE_CHECKING:
    import numpy as np

    from clipsieve.features.stored import Features
    from clipsieve.stages.job import Job


def earlier_identity(job: "Job") -> str | None:
    if not (name := job.settings.select.extend):
        return None
    if file := _file_named(name):
        open_table(file, ["uid"]).require("uid", "uid")
        return file.identity(job.store.digest)
    return str(find_version(open_project(job.settings.version).git, name).record["identity"])


def was_decided_on(job: "Job") -> bool:
    """As far as its record tells, or the files beside it: a restored version's, or those of `select`."""
    if not (name := job.settings.select.extend):
        return False
    if not (file := _file_named(name)):
        return bool(find_version(open_project(job.settings.version).git, name).record.get("decisions"))
    if file.is_remote:
        return False
    import pyarrow.parquet as pq

    left_out, drops = Path(file.path).with_name("left_out.parquet"), [("reason", "=", "dropped_by_decision")]
    has_drops = left_out.is_file() and len(pq.read_table(left_out, columns=["reason"], filters=drops)) > 0
    return has_drops or left_out.with_name("decisions.parquet").is_file()


def earlier_uids(job: "Job") -> list[str]:
    if not (name := job.settings.select.extend):
        return []
    if file := _file_named(name):
        return _uids_in(file)
    project = open_project(job.settings.version)
    with fetched(project, find_version(project.git, name)) as folder:
        return _uids_in(_file_named(str(folder)))


def earlier_rows(job: "Job", pool: "Features") -> tuple["np.ndarray", int]:
    """Those of its pairs that are still in the pool, in its order, and how many it had."""
    import numpy as np
    import pyarrow as pa

    from clipsieve.features.subsets import find_rows
    from clipsieve.features.uids import ABSENT

    if not (name := job.settings.select.extend):
        return np.empty(0, int), 0
    uids = earlier_uids(job)
    rows = find_rows(pool, pa.array(uids, pa.large_string()))
    if uids and (rows == ABSENT).all():
        raise UserError(
            f"none of the {len(uids):,} pairs of select.extend {name} is in the pool; name a subset of this pool. "
            "A pair without a uid gets another when its image or caption changes"
        )
    return rows[rows != ABSENT], len(uids)


def _file_named(name: str) -> File | None:
    """None for a version. A bare NAME would mean another subset as soon as this run has been versioned."""
    path = absolute(name)
    file = find_file(f"{path}/subset.parquet" if Path(path).is_dir() else path)
    if file or re.fullmatch(r"[^/]+@v\d+", name):
        return file
    raise UserError(f"select.extend {name} is neither a file nor a version; name a subset.parquet, or NAME@vN")


def _uids_in(file: File | None) -> list[str]:
    assert file is not None
    table = open_table(file, ["uid"])
    column = table.require("uid", "uid")
    return list(dict.fromkeys(filter(None, (as_text(row[column]) for row in table.rows([column])))))
