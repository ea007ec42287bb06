"""Brings a published benchmark's files into its folder, and holds them to what their publisher says of them."""

import glob
import json
import tarfile
from fnmatch import fnmatch
from pathlib import Path

from filelock import FileLock
from huggingface_hub import HfApi, RepoFile, snapshot_download
from huggingface_hub.errors import HfHubHTTPError

from clipsieve.errors import ServiceError, UserError
from clipsieve.io.download import download, has_checksum
from clipsieve.io.retry import Refused, with_retries
from clipsieve.readers.benchmarks.benchmark import checked_examples
from clipsieve.readers.benchmarks.named import folder_of, open_published
from clipsieve.readers.catalog import CatalogEntry, PublishedFile
from clipsieve.settings import Settings
from clipsieve.store.artifacts import write_whole

LISTING_FILE = ".hub-files.json"  # the Hub's checksums, kept so that `verify` needs no network
LISTING_FORMAT = 1


def fetch(entry: CatalogEntry, folder: Path, side: int) -> None:
    """Files that are there and right are kept. Raises UserError at the end if some must be saved by hand."""
    with FileLock(folder / ".lock"):
        if entry.hub:
            _fetch_from_hub(entry.hub, entry, folder)
            return
        files = entry.files_at(side)
        for file in files:
            if file.url and fault_of(file, folder):
                download(file.url, folder / file.name, file.checksum)
            if file.name.endswith(".tar.gz"):
                _unpack(folder / file.name)
    if by_hand := [file.name for file in files if not file.url and fault_of(file, folder)]:
        raise UserError(f"download {' and '.join(by_hand)} from {entry.page} by hand, into {folder}")


def fault_of(file: PublishedFile, folder: Path) -> str | None:
    if not (folder / file.name).is_file():
        return f"{file.name} is missing"
    if file.checksum and not has_checksum(folder / file.name, file.checksum):
        return f"{file.name} has the wrong checksum"
    return None


def _fetch_from_hub(repository: str, entry: CatalogEntry, folder: Path) -> None:
    """`snapshot_download` checks only a file's size, and trusts one that is there, so checksums are compared here."""
    files = _list_hub_files(repository, entry, folder)

    def download_faulty() -> list[PublishedFile]:
        faulty = [file for file in files if fault_of(file, folder)]
        if names := [glob.escape(file.name) for file in faulty]:
            snapshot_download(
                repository, repo_type="dataset", local_dir=folder, allow_patterns=names, force_download=True
            )
        return faulty

    try:
        downloaded = with_retries(entry.page, download_faulty)
    except Refused:
        raise _needs_login(entry, folder) from None
    except (HfHubHTTPError, ValueError):  # all that is left is a 404
        raise ServiceError(f"{entry.page} lacks a file that it lists") from None
    if wrong := [file.name for file in downloaded if fault_of(file, folder)]:
        for name in wrong:
            (folder / name).unlink(missing_ok=True)
        raise ServiceError(f"{', '.join(wrong)} came without the published checksum, so the download was discarded")


def _list_hub_files(repository: str, entry: CatalogEntry, folder: Path) -> list[PublishedFile]:
    """Also keeps the checksums in the folder: the client gives those of large files only while online."""
    try:
        tree = list(HfApi().list_repo_tree(repository, recursive=True, repo_type="dataset"))
    except Exception as error:  # it has retried, and passes on the errors of whichever HTTP library it is built on
        if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403, 404):
            raise _needs_login(entry, folder) from None
        raise ServiceError(f"{entry.page} could not be listed ({type(error).__name__})") from None
    checksums = {
        item.path: f"sha256:{item.lfs.sha256}" if item.lfs else f"git:{item.blob_id}"
        for item in tree
        if isinstance(item, RepoFile) and any(fnmatch(item.path, pattern) for pattern in entry.hub_files)
    }
    if not checksums or not all((folder / name).resolve().is_relative_to(folder.resolve()) for name in checksums):
        raise ServiceError(f"{entry.page} does not list the expected files ({', '.join(entry.hub_files)})")
    write_whole(folder / LISTING_FILE, json.dumps({"format": LISTING_FORMAT, "checksums": checksums}, indent=1))
    return [PublishedFile(name=name, checksum=checksum) for name, checksum in checksums.items()]


def _needs_login(entry: CatalogEntry, folder: Path) -> UserError:
    return UserError(
        f"{entry.page} is gone or needs a login; accept its terms there and set HF_TOKEN, "
        f"or save its {', '.join(entry.hub_files)} under {folder}"
    )


def _unpack(archive: Path) -> None:
    """Compressed tars cannot be read at random, so they are unpacked. Members that are already whole are left."""
    with tarfile.open(archive) as members:
        for member in members:
            file = archive.parent / member.name
            if member.isfile() and not (file.is_file() and file.stat().st_size == member.size):
                members.extract(member, archive.parent, filter="data")


def verify(entry: CatalogEntry, settings: Settings) -> str:
    """Says what was checked, or raises UserError."""
    folder = folder_of(entry, settings)
    files = entry.files_at(settings.evaluate.medmnist_side)
    if entry.hub and (folder / LISTING_FILE).is_file():  # a set that came by other means has no listing
        listing = json.loads((folder / LISTING_FILE).read_bytes())
        if listing["format"] != LISTING_FORMAT:
            raise UserError(f"{folder / LISTING_FILE} was written by another clipsieve; fetch the benchmark again")
        files = [PublishedFile(name=name, checksum=checksum) for name, checksum in listing["checksums"].items()]
    if faults := [fault for file in files if (fault := fault_of(file, folder))]:
        raise UserError(f"in {folder}, {', '.join(faults)}")
    benchmark = open_published(entry, settings)
    examples = checked_examples(benchmark, "test")
    size = len({example.group for example in examples}) if benchmark.task == "association" else len(examples)
    if entry.size not in (None, size):
        raise UserError(f"it has {size:,} test examples, where {entry.size:,} are published")
    checked = sum(bool(file.checksum) for file in files)
    return f"{size:,} test examples; " + (f"checksums right: {checked}" if checked else "no checksum is known")
