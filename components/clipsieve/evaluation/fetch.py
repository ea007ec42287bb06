"""Brings a published benchmark's files into its folder."""

import json
import tarfile
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

from filelock import FileLock

from clipsieve.errors import ServiceError, UserError
from clipsieve.io.download import download, has_checksum
from clipsieve.readers.catalog import Entry, PublishedFile
from clipsieve.store.artifacts import write_whole

LISTING_FILE = ".hub-files.json"  # the Hub's checksums, kept so that `verify` needs no network
LISTING_FORMAT = 1


def fetch(entry: Entry, folder: Path, side: int) -> None:
    """Files that are there and right are kept. Raises UserError at the end if some must be saved by hand."""
    with FileLock(folder / ".lock"):
        files, headers = _ask_the_hub(entry, folder) if entry.hub else (entry.files_at(side), {})
        for file in files:
            if file.url and fault_of(file, folder):
                download(file.url, folder / file.name, file.checksum, headers)
            if file.name.endswith(".tar.gz"):
                _unpack(folder / file.name)
    if by_hand := [file.name for file in files if not file.url and fault_of(file, folder)]:
        raise UserError(f"download {' and '.join(by_hand)} from {entry.page} by hand, into {folder}")


def expected_files(entry: Entry, folder: Path, side: int) -> list[PublishedFile]:
    """Without asking the Hub: none for a set of its that came into the folder by other means."""
    if not (entry.hub and (folder / LISTING_FILE).is_file()):
        return entry.files_at(side)
    listing = json.loads((folder / LISTING_FILE).read_bytes())
    if listing["format"] != LISTING_FORMAT:
        raise UserError(f"{folder / LISTING_FILE} was written by another clipsieve; fetch the benchmark again")
    return [PublishedFile(name=name, checksum=checksum) for name, checksum in listing["checksums"].items()]


def fault_of(file: PublishedFile, folder: Path) -> str | None:
    if not (folder / file.name).is_file():
        return f"{file.name} is missing"
    if file.checksum and not has_checksum(folder / file.name, file.checksum):
        return f"{file.name} has the wrong checksum"
    return None


def _ask_the_hub(entry: Entry, folder: Path) -> tuple[list[PublishedFile], dict[str, str]]:
    """The files to fetch, and the headers that carry the user's token, if they have one."""
    from huggingface_hub import HfApi, RepoFile, hf_hub_url
    from huggingface_hub.errors import HfHubHTTPError
    from huggingface_hub.utils import build_hf_headers

    repository = entry.hub or ""
    try:
        tree = list(HfApi().list_repo_tree(repository, recursive=True, repo_type="dataset"))
    except Exception as error:  # the Hub's client passes on the errors of whichever HTTP library it is built on
        if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403, 404):
            raise UserError(
                f"{entry.page} is gone or needs a login; accept its terms there and set HF_TOKEN, "
                f"or save its {', '.join(entry.hub_files)} under {folder}"
            ) from None
        raise ServiceError(f"{entry.page} could not be listed ({type(error).__name__})") from None
    checksums = {
        it.path: f"sha256:{it.lfs.sha256}" if it.lfs else f"git:{it.blob_id}"
        for it in tree
        if isinstance(it, RepoFile) and any(fnmatch(it.path, pattern) for pattern in entry.hub_files)
    }
    if not checksums or not all((folder / name).resolve().is_relative_to(folder.resolve()) for name in checksums):
        raise ServiceError(f"{entry.page} does not list the expected files ({', '.join(entry.hub_files)})")
    write_whole(folder / LISTING_FILE, json.dumps({"format": LISTING_FORMAT, "checksums": checksums}, indent=1))
    url_of = partial(hf_hub_url, repository, repo_type="dataset")
    files = [PublishedFile(name=name, url=url_of(name), checksum=checksum) for name, checksum in checksums.items()]
    return files, build_hf_headers()


def _unpack(archive: Path) -> None:
    """Compressed tars cannot be read at random, so they are unpacked. Members that are already whole are left."""
    with tarfile.open(archive) as members:
        for member in members:
            file = archive.parent / member.name
            if member.isfile() and not (file.is_file() and file.stat().st_size == member.size):
                members.extract(member, archive.parent, filter="data")
