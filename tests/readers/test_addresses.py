"""A URL's secrets are never shown, and what is shown is never used as an address."""

import hashlib
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import pools
import toy
from clipsieve.errors import UserError, redact
from clipsieve.io import retry
from clipsieve.io.files import File, fixed_part

PAIRS = pools.samples(4)
DATE = {"Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}


class Handler(BaseHTTPRequestHandler):
    """Serves the test's folder to requests that have `server.query`, after `server.busy` refusals."""

    def do_HEAD(self):
        path, _, query = self.path.partition("?")
        file, self.server.busy = Path(path[1:]), self.server.busy - 1
        status = 429 if self.server.busy >= 0 else 403 if query != self.server.query else 200 if file.is_file() else 404
        body = file.read_bytes() if status == 200 else b""
        self.send_response(status)
        for header in ({"Content-Length": str(len(body))} | self.server.extra_headers).items():
            self.send_header(*header)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_WAIT_SECONDS", 0)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.query, server.extra_headers, server.busy = (
            f"http://127.0.0.1:{server.server_port}",
            "",
            {},
            0,
        )
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("secret", "shown"),
    [
        ("https://host/a.tar?user=me@example.org&sig=HUSH", "https://host/a.tar"),
        ("https://host:8000?user=me@example.org&sig=HUSH", "https://host:8000"),
        ("https://host:port/a?user=me@example.org&sig=HUSH", "https://host:port/a"),
        ("https://host/a.tar?HUSH", "https://host/a.tar"),
        ("https://host/my set/a.tar?sig=HU'SH", "https://host/my set/a.tar"),
        ("https://host/a?next=http://other/b&sig=HUSH", "https://host/a"),
        ("https://host/a#token=HUSH", "https://host/a"),
        ("http://me:HUSH@host/#/a?workflowType=machine_learning", "http://host/#/a?workflowType=machine_learning"),
        ("http://host/#/a?workflowType=machine_learning&sig=HUSH", "http://host/#/a"),
        ("postgresql://host/db?password=HUSH", "postgresql://host/db"),
        *((f"https://me:HU{sign}SH@host/set@v1/a.tar", "https://host/set@v1/a.tar") for sign in "'\"/?#@[:"),
        ("https://me@example.org:HUSH@[::1]:80/a", "https://[::1]:80/a"),
        *((url, url) for url in ("s3://bucket/set@v1/0?.tar", "http://host:5000/#/models/a", "sqlite:///a@b.db")),
    ],
)
@pytest.mark.parametrize("sentence", ["{}", "{} failed; ask me@example.org", "(url='{0}'), then\npath: {0}\n"])
def test_only_the_secrets_are_taken_from_a_text(secret, shown, sentence):
    assert redact(sentence.format(secret)) == sentence.format(shown)


def test_an_at_sign_in_a_bucket_is_part_of_the_address():
    assert File("s3://bucket/set@v1/0.parquet", 1, "").beside(".npz") == "s3://bucket/set@v1/0.npz"
    assert fixed_part("s3://bucket/set@v1/*.parquet") == "s3://bucket/set@v1"


@pytest.mark.parametrize("query", ["", "user=me@example.org&sig=HUSH/"])
def test_the_files_beside_a_link_are_found(server, query):
    server.query, ending = query, f"?{query}" if query else ""
    toy.write_embeddings(Path("set@v1"), *toy.clustered_embeddings(5, seed=0))
    toy.write_tar(Path("set@v1/0.tar"), [("0.png", PAIRS[0][0]), ("0.cls", b"1")])
    Path("set@v1/classnames.txt").write_text("cyst\nmass\n")
    (stored,) = pools.shards(f"{server.url}/set@v1/00000.parquet{ending}", embeddings="toy")
    assert (stored.name, len(stored.vectors()[0])) == (f"{server.url}/set@v1/00000.parquet", 5)
    assert pools.contents(f"{server.url}/set@v1/0.tar{ending}") == [(PAIRS[0][0], "an image of mass")]


def test_a_wrong_signature_is_the_users_to_mend(server):
    server.query = "sig=right"
    with pytest.raises(UserError, match="may not be read") as raised:
        pools.shards(f"{server.url}/0.tar?user=me@example.org&sig=HUSH")
    assert "HUSH" not in str(raised.value)


@pytest.mark.parametrize("headers", [{}, DATE])
def test_a_shard_replaced_by_one_of_its_size_has_a_new_identity(server, headers):
    server.extra_headers, url = headers, f"{server.url}/pool/00000.tar"
    pools.webdataset(Path("pool"), PAIRS)
    before, size = pools.identities(url), Path("pool/00000.tar").stat().st_size
    assert pools.identities(url) == before
    pools.webdataset(Path("pool"), PAIRS[::-1])
    assert Path("pool/00000.tar").stat().st_size == size
    assert pools.identities(url) != before


def test_a_shard_with_an_etag_keeps_the_identity_that_stored_features_have(server):
    server.extra_headers, url = {"ETag": '"a"'}, f"{server.url}/pool/00000.tar"
    pools.webdataset(Path("pool"), PAIRS)
    version = hashlib.sha256(repr([url, ['"a"', *[None] * 5]]).encode()).hexdigest()
    assert pools.identities(url) == {f"{Path('pool/00000.tar').stat().st_size} {version}"}


def test_a_busy_server_is_given_the_time_that_it_asks_for(server, monkeypatch):
    pools.webdataset(Path("pool"), PAIRS)
    monkeypatch.setattr(time, "sleep", (waits := []).append)
    server.extra_headers, server.busy = {"Retry-After": "30"}, 4  # each attempt is a HEAD and a GET
    assert pools.contents(f"{server.url}/pool/00000.tar") == sorted(PAIRS)
    assert waits == [30, 30]
