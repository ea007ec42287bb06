import hashlib
import io
import json
import shutil
import socket
import tarfile
import threading
import time
from dataclasses import replace
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from clipsieve.errors import ServiceError, UserError
from clipsieve.io import download, retry
from clipsieve.readers import catalog
from clipsieve.readers.catalog import PublishedFile
from evaluation.published_files import write_published

CONTENT = bytes(range(256)) * 40
COMMIT = "c0" * 20


def md5(content):
    return f"md5:{hashlib.md5(content).hexdigest()}"


class Handler(BaseHTTPRequestHandler):
    """Serves `server.files`. Each GET takes the next of `server.faults`: a status, `cut` or `no ranges`."""

    def do_HEAD(self):
        content = self.server.files[self.path]
        self.send_response(self.server.head_status)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()

    def do_GET(self):
        path, start = self.path.partition("?")[0], int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.server.requests.append((path, start))
        fault, content = self.server.faults.pop(0) if self.server.faults else None, self.server.files.get(path)
        start = 0 if fault == "no ranges" else start
        status = 404 if content is None else 416 if start >= len(content) else 206 if start else 200
        status = fault if isinstance(fault, int) else status
        body = content[start:] if status < 300 else b""
        self.send_response(status)
        if status in (429, 503) and self.server.retry_after:
            self.send_header("Retry-After", self.server.retry_after)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:1000] if fault == "cut" else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path_factory):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.faults, server.requests = {"/file": CONTENT}, [], []
        server.retry_after, server.head_status = None, 200
        server.url = f"http://127.0.0.1:{server.server_port}"
        look_up = socket.getaddrinfo

        def only_this_server(host, port, *more, **options):
            if (host, port) != server.server_address:
                pytest.fail(f"a test asked for {host}")
            return look_up(host, port, *more, **options)

        monkeypatch.setattr(socket, "getaddrinfo", only_this_server)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        # What HF_ENDPOINT sets when the Hub's client is imported.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path_factory.mktemp("hub")))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(retry, "FIRST_WAIT_SECONDS", 0)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def publish(server, tmp_path, monkeypatch):
    """Puts a small copy of a benchmark on the server, and points the catalog at it."""
    entries = catalog.catalog()
    monkeypatch.setattr(catalog, "catalog", lambda: entries)

    def publish(name, size=8):
        entry = entries[name]
        write_published([entry], tmp_path / "origin")
        folder = tmp_path / "origin" / entry.folder
        files = {
            file.relative_to(folder).as_posix(): file.read_bytes()
            for file in sorted(folder.rglob("*.*"))
            if file.is_file()
        }
        if entry.hub:
            tree = [hub_listing(*file) for file in (files | {"train/0.tar": b"not wanted"}).items()]
            api = f"/api/datasets/{entry.hub}"
            server.files |= {f"{api}/tree/{revision}": json.dumps(tree).encode() for revision in ("main", COMMIT)}
            server.files[f"{api}/revision/main"] = json.dumps({"id": entry.hub, "sha": COMMIT}).encode()
        if name == "chestxray14":
            packed = io.BytesIO()
            with tarfile.open(fileobj=packed, mode="w:gz") as archive:
                archive.add(folder / "images", "images")
            files = {key: data for key, data in files.items() if "/" not in key} | {
                "images_001.tar.gz": packed.getvalue()
            }
        server.files |= {f"/datasets/{entry.hub}/resolve/{COMMIT}/{key}": data for key, data in files.items()}
        by_hand = {file.name for file in entry.files if not file.url}
        base = f"{server.url}/datasets/{entry.hub}/resolve/{COMMIT}"
        listed = [
            PublishedFile(name=key, url=None if key in by_hand else f"{base}/{key}", checksum=md5(data))
            for key, data in files.items()
        ]
        entries[name] = replace(entry, size=size, files=() if entry.hub else listed)
        return folder

    return publish


def hub_listing(path, content):
    blob = hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()
    large = {"lfs": {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 130}}
    return {"type": "file", "path": path, "size": len(content), "oid": blob} | ({} if path.endswith("txt") else large)


@pytest.mark.parametrize(
    ("faults", "starts"),
    [
        (["cut"] * 6, [0, 1000, 2000, 3000, 4000, 5000, 6000]),
        (["cut", "no ranges"], [0, 1000]),
        ([503, "cut", 429], [0, 0, 1000, 1000]),
    ],
)
def test_a_transfer_that_is_cut_off_goes_on_from_there(server, tmp_path, faults, starts):
    server.faults = faults
    download.download(f"{server.url}/file", tmp_path / "file", md5(CONTENT))
    assert (tmp_path / "file").read_bytes() == CONTENT
    assert [start for _, start in server.requests] == starts


@pytest.mark.parametrize("as_date", [False, True])
def test_a_busy_server_is_given_the_time_that_it_asks_for(command, server, publish, monkeypatch, as_date):
    publish("pcam")
    monkeypatch.setattr(time, "sleep", (waits := []).append)
    server.retry_after = formatdate(time.time() + 600, usegmt=True) if as_date else "600"
    server.faults = [None, 503, 429]  # the Hub's listing, then the start of the download
    assert command("fetch", "pcam")[0] == 0
    assert [round(wait, -2) for wait in waits if wait > 1] == [600, 600]


def test_a_wait_of_hours_is_left_to_the_user(server, tmp_path):
    server.faults, server.retry_after = [429], "7200"
    with pytest.raises(ServiceError, match="120 minutes"):
        download.download(f"{server.url}/file", tmp_path / "file", None)


def test_a_later_call_picks_up_what_a_failed_one_left(server, tmp_path):
    server.faults = ["cut", *[503] * retry.ATTEMPTS]
    with pytest.raises(ServiceError, match="HTTP 503"):
        download.download(f"{server.url}/file", tmp_path / "file", md5(CONTENT))
    assert not (tmp_path / "file").exists()
    download.download(f"{server.url}/file", tmp_path / "file", md5(CONTENT))
    assert server.requests[-1] == ("/file", 1000) and (tmp_path / "file").read_bytes() == CONTENT


def test_a_partial_file_that_is_whole_is_not_fetched_again(server, tmp_path):
    (tmp_path / "file.partial").write_bytes(CONTENT)
    download.download(f"{server.url}/file", tmp_path / "file", md5(CONTENT))
    assert [file.name for file in tmp_path.iterdir()] == ["file"] and server.requests == [("/file", len(CONTENT))]


def test_a_wrong_checksum_leaves_nothing_behind(server, tmp_path):
    with pytest.raises(ServiceError, match="published checksum"):
        download.download(f"{server.url}/file", tmp_path / "file", md5(b"other"))
    assert not list(tmp_path.iterdir())


def test_a_404_is_not_tried_again(server, tmp_path):
    with pytest.raises(UserError, match=r"HTTP 404; get the file by hand and save it as .*a\.npz$"):
        download.download(f"{server.url}/gone", tmp_path / "a.npz", None)
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("name", "size", "damaged"),
    [
        ("dermamnist", 8, "dermamnist_224.npz"),
        ("pcam", 8, "test/1.tar"),
        ("cifar10", 8, "classnames.txt"),
        ("misc/winogavil", 3, "winogavil_images.zip"),
        ("pollen", 2, "perception/0.1.0/ubench-test-00001-of-00002.arrow"),
    ],
)
def test_fetch_verify_and_repair(command, server, publish, tmp_path, name, size, damaged):
    folder = tmp_path / "work" / "benchmarks" / publish(name, size).name
    status, output, _ = command("fetch", name)
    assert status == 0 and f"licence: {catalog.catalog()[name].licence}" in output
    server.requests.clear()
    assert command("verify", name)[0] == 0 and not server.requests

    (folder / damaged).write_bytes((folder / damaged).read_bytes()[::-1])
    status, output, _ = command("verify", name)
    assert status == 2 and f"{damaged} has the wrong checksum" in output
    assert command("fetch", name)[0] == command("verify", name)[0] == 0
    assert [path.partition(f"/{COMMIT}/")[2] for path, _ in server.requests if "/api/" not in path] == [damaged]


def test_files_to_save_by_hand_are_named_and_the_rest_is_fetched(command, publish, tmp_path):
    origin, folder = publish("chestxray14", size=4), tmp_path / "work" / "benchmarks" / "chestxray14"
    publish("bloodmnist")
    status, output, errors = command("fetch", "chestxray14", "bloodmnist")
    assert status == 2 and "bloodmnist: ready" in output
    assert "Data_Entry_2017_v2020.csv and test_list.txt from https://nihcc" in errors and str(folder) in errors
    for name in ("Data_Entry_2017_v2020.csv", "test_list.txt"):
        (folder / name).write_bytes((origin / name).read_bytes())
    assert command("fetch", "chestxray14")[0] == command("verify", "chestxray14")[0] == 0


def test_a_set_that_needs_a_login_says_what_to_do(command, server, publish):
    publish("pollen")
    server.faults = [401]
    status, _, errors = command("fetch", "pollen")
    assert status == 2 and "HF_TOKEN" in errors and "ubench-test-*.arrow" in errors and "benchmarks/uBench" in errors


def test_a_gated_set_that_lists_its_files_says_what_to_do_too(command, server, publish):
    publish("pollen")
    server.head_status = 403
    status, _, errors = command("fetch", "pollen")
    assert status == 2 and "HF_TOKEN" in errors


@pytest.mark.parametrize("served", ["other bytes", "nothing"])
def test_a_hub_file_that_is_not_as_listed_is_not_kept(command, server, publish, tmp_path, served):
    folder = tmp_path / "work" / "benchmarks" / publish("pcam").name
    (path,) = [path for path in server.files if path.endswith("test/1.tar")]
    server.files[path] = server.files[path][::-1]
    server.head_status = 404 if served == "nothing" else 200
    assert command("fetch", "pcam")[0] == 1
    assert not (folder / "test" / "1.tar").exists()


def test_a_set_that_the_first_release_fetched_is_verified_and_kept(command, server, publish, tmp_path):
    origin = publish("cifar10")
    folder = shutil.copytree(origin, tmp_path / "work" / "benchmarks" / origin.name)
    names = [file.relative_to(folder).as_posix() for file in folder.rglob("*.*")]
    listed = [hub_listing(name, (folder / name).read_bytes()) for name in names]
    checksums = {
        item["path"]: f"sha256:{item['lfs']['oid']}" if "lfs" in item else f"git:{item['oid']}" for item in listed
    }
    (folder / ".hub-files.json").write_text(json.dumps({"format": 1, "checksums": checksums}))
    assert f"checksums right: {len(names)}" in command("verify", "cifar10")[1] and not server.requests
    assert command("fetch", "cifar10")[0] == 0
    assert all("/api/" in path for path, _ in server.requests)


def test_verify_holds_a_set_to_its_published_size(command, publish):
    publish("octmnist", size=1000)
    command("fetch", "octmnist")
    assert "8 test examples, where 1,000 are published" in command("verify", "octmnist")[1]
