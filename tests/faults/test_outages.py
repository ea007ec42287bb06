"""Servers that go away, reads that fail for a while, and logins that must stay secret."""

import errno
import os
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository

import clipsieve
import pools
import whole_run
from clipsieve.errors import ServiceError, UserError
from clipsieve.features import embedding
from clipsieve.io import files, retry
from servers import use_s3

PAIRS = pools.samples(8)


class S3:
    """moto's server on loopback. It keeps its objects while it is stopped."""

    def __init__(self, port=0):
        self.port = port

    def start(self):
        from moto.server import ThreadedMotoServer

        self.server = ThreadedMotoServer("127.0.0.1", self.port, verbose=False)
        self.server.start()
        self.port = self.server.get_host_and_port()[1]

    def stop(self):
        self.server.stop()
        self.server._server.server_close()

    def upload(self, folder, prefix):
        import boto3

        client = boto3.Session().client("s3")
        client.create_bucket(Bucket="pools")
        for file in Path(folder).rglob("*"):
            if file.is_file():
                client.put_object(Bucket="pools", Key=f"{prefix}/{file.relative_to(folder)}", Body=file.read_bytes())
        return f"s3://pools/{prefix}"


@pytest.fixture(scope="module")
def s3():
    s3fs = pytest.importorskip("s3fs")
    server = S3()
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        use_s3(patch, server.port)
        s3fs.S3FileSystem.clear_instance_cache()
        yield server
        s3fs.S3FileSystem.clear_instance_cache()
    server.stop()


@pytest.mark.parametrize(
    "write", [write for write in pools.FORMATS if write not in (pools.open_clip_table, pools.synthesized)]
)
def test_each_format_reads_the_same_from_s3(s3, tmp_path, write):
    path = Path(write(tmp_path / "pool", PAIRS))
    url = s3.upload(tmp_path / "pool", write.__name__) + str(path).removeprefix(str(tmp_path / "pool"))
    assert pools.contents(url) == sorted(PAIRS)


def test_globs_embeddings_and_mistakes_on_s3(s3, stored_run):
    url = s3.upload(stored_run["pool.path"], "stored")
    assert len(pools.read(f"{url}/*[01].parquet", embeddings="toy")[0]) == 200
    for wrong, named in (
        (f"{url}-not", "does not exist"),
        ("s3://no-bucket/a", "does not exist"),
        ("s3://id:hush@pools/a", "AWS_ACCESS"),
    ):
        with pytest.raises(UserError, match=named) as raised:
            pools.shards(wrong)
        assert "hush" not in str(raised.value)


def test_a_local_table_may_name_images_on_s3(s3):
    url = s3.upload(pools.write_files("images", {"0.png": PAIRS[0][0]}), "named")
    pairs, skipped = pools.read(pools.write_files("table", {"a.csv": f"image,text\n{url}/0.png,a\n{url}/1.png,b"}))
    assert ([pair.image for pair in pairs], skipped) == ([PAIRS[0][0]], [(f"{url}/1.png", "image is missing")])


def test_a_shard_replaced_on_s3_has_a_new_identity(s3, tmp_path):
    before = pools.identities(url := s3.upload(pools.webdataset(tmp_path / "a", PAIRS), "replaced"))
    s3.upload(pools.webdataset(tmp_path / "b", [PAIRS[1], PAIRS[0], *PAIRS[2:]]), "replaced")
    assert len(pools.identities(url) - before) == len(pools.identities(url) & before) == 1


def test_s3_taken_away_in_mid_run(s3, clean, settings, command, monkeypatch):
    settings |= {"pool.path": s3.upload(settings["pool.path"], "outage")}
    real, calls = embedding.embed_images, []

    def embed_until_the_outage(*arguments, **options):
        calls.append(1)
        if len(calls) == 3:
            s3.stop()
        return real(*arguments, **options)

    monkeypatch.setattr(embedding, "embed_images", embed_until_the_outage)
    failed = command("run", settings=settings)
    s3.start()
    assert failed.status == 1
    assert "could not be read" in failed.err.splitlines()[-1]
    assert sum("features" in path.parts for path in whole_run.finished(settings["workdir"])) == 2
    results = clipsieve.run(settings)
    assert len(calls) == 5  # four shards, one of them twice
    outcome = whole_run.outcome({stage: result.path for stage, result in results.items() if stage != "embed"})
    assert outcome.items() <= clean.outcome.items()


@contextmanager
def failing_reads(monkeypatch, path, times):
    real, left = files.File._read_exactly, [times]

    def read(file, start, size):
        if file.path.endswith(path) and left[0]:
            left[0] -= 1
            raise OSError(errno.EIO, "Input/output error")
        return real(file, start, size)

    with monkeypatch.context() as patch:
        patch.setattr(files.File, "_read_exactly", read)
        yield
    assert left[0] < times


def test_a_read_error_is_retried_and_never_stored(settings, tmp_path, monkeypatch):
    settings |= {"pool.path": str(pools.caption_files(tmp_path / "pool", pools.samples(50)))}
    with failing_reads(monkeypatch, "fig.9.PNG", times=99), pytest.raises(ServiceError, match=r"fig\.9\.PNG"):
        clipsieve.run(settings, until="embed")
    with failing_reads(monkeypatch, "fig.9.PNG", times=retry.ATTEMPTS - 1):
        result = clipsieve.run(settings, until="embed")["embed"]
    assert result.summary["pool"]["pairs"] == 50
    assert not pq.read_table(result.path / "skipped.parquet")


@pytest.mark.parametrize(
    ("write", "path"),
    [
        (pools.hugging_face, "train-00000-of-00001.parquet"),
        (pools.roco, "train_images.zip"),
        (pools.medtrinity, ".zst"),
        (pools.webdataset, ".tar"),
    ],
)
def test_no_parser_takes_an_outage_for_damage(tmp_path, monkeypatch, write, path):
    pool = write(tmp_path / "pool", PAIRS)
    with failing_reads(monkeypatch, path, times=999), pytest.raises(ServiceError):
        pools.read(pool)


def test_a_shard_replaced_in_mid_run_is_not_read_under_its_old_identity(tmp_path):
    shard, _ = pools.shards(pools.webdataset(tmp_path / "pool", PAIRS))
    os.utime(shard.name, (0, 0))
    with pytest.raises(ServiceError, match="changed or removed"):
        list(shard.read())


@pytest.fixture
def web(clean):
    """Serves the pool on loopback, and answers 503 while `busy` counts down."""

    class Handler(SimpleHTTPRequestHandler):
        def send_head(self):
            server.busy -= 1
            return self.send_error(503) if server.busy >= 0 else super().send_head()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=clean.settings["pool.path"])) as server:
        server.busy = 0
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_a_login_in_the_pools_address_is_shown_and_stored_nowhere(web, settings, database, command):
    url = f"http://me:hush1@127.0.0.1:{web.server_port}/{{00000..00002}}.tar?signature=hush2"
    settings |= {"pool.path": url, "tracking.enabled": True}
    web.busy = 3
    done = [command("run", settings=settings), command("inspect", url), command("settings", settings=settings)]
    done.append(command("inspect", url.replace("00002", "00003")))
    web.busy = 999
    done.append(command("run", settings=settings))
    assert [result.status for result in done] == [0, 0, 0, 2, 1]
    assert "hush" not in str(done)
    assert [
        file for file in Path(settings["workdir"]).rglob("*") if file.is_file() and b"hush" in file.read_bytes()
    ] == []


def test_mlflow_taken_away_in_mid_run(clean, settings, database, command, result_of, monkeypatch):
    from mlflow import MlflowClient
    from mlflow.exceptions import MlflowException

    def refuse(*_, **__):
        raise MlflowException("connection refused")

    settings |= {"tracking.enabled": True}
    clipsieve.run(settings, until="score")
    for method in ("get_run", "log_batch", "log_artifacts", "create_model_version"):
        kept = whole_run.finished(settings["workdir"])
        with monkeypatch.context() as patch:
            patch.setattr(LocalArtifactRepository if method == "log_artifacts" else MlflowClient, method, refuse)
            failed = command("run", settings=settings)
        assert (failed.status, "MLflow" in failed.err.splitlines()[-1]) == (1, True), method
        assert whole_run.finished(settings["workdir"]).items() >= kept.items()
    assert result_of(settings) == clean.outcome
    client = MlflowClient(f"sqlite:///{database}", registry_uri=f"sqlite:///{database}")
    (version,) = client.search_model_versions()
    (run,) = all_runs(client)
    assert (run.info.run_id, run.info.status) == (version.run_id, "FINISHED")
    assert {"embed", "select", "train", "evaluate"} <= {
        name.replace("/", ".").split(".")[0] for name in run.data.metrics
    }


def test_a_run_that_mlflow_began_but_we_never_heard_of_is_taken_up(stored_run, database, monkeypatch):
    from mlflow import MlflowClient

    real = MlflowClient.create_run

    def interrupted(*arguments, **options):
        real(*arguments, **options)
        raise KeyboardInterrupt

    stored_run |= {"tracking.enabled": True}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(MlflowClient, "create_run", interrupted)
        clipsieve.run(stored_run, until="embed")
    clipsieve.run(stored_run, until="embed")
    assert [run.info.status for run in all_runs(MlflowClient(f"sqlite:///{database}"))] == ["FINISHED"]


def all_runs(client):
    return client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
