"""A registered model behind a running `mlflow models serve`, asked in each of MLflow's forms of request."""

import base64
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_fixed

import clipsieve
import toy
from clipsieve.models.encoder import Encoder

FILES = [toy.colour_image(colour, 1) for colour in ("red", "blue")]
RED, BLUE = (base64.b64encode(file).decode() for file in FILES)
TEXT = "a grün patch"

MIXED = [{"image": RED}, {"text": TEXT}, {"image": BLUE, "text": TEXT}]
WITH_NULLS = [{"image": None, "text": None} | row for row in MIXED]
FORMS = [
    {"inputs": MIXED},
    {"inputs": {"image": [RED, None, BLUE], "text": [None, TEXT, TEXT]}},
    {"instances": WITH_NULLS},
    {"dataframe_records": MIXED},
    {
        "dataframe_split": {
            "columns": ["image", "text"],
            "index": [7, 7, 2],
            "data": [[*r.values()] for r in WITH_NULLS],
        }
    },
]


@contextmanager
def served(uri, database):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["mlflow", "models", "serve", "-m", uri, "--env-manager=local", "--host=127.0.0.1", f"--port={port}"]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"MLFLOW_TRACKING_URI": f"sqlite:///{database}", "PATH": path}
    with (
        subprocess.Popen(command, env=environment, start_new_session=True) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as client,
    ):
        try:
            starting = retry_if_exception_type(httpx.ConnectError)
            stop = stop_after_delay(400) | (lambda _: server.poll() is not None)
            Retrying(retry=starting, stop=stop, wait=wait_fixed(0.5))(client.get, "/ping")
            yield lambda body: client.post("/invocations", json=body)
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def test_a_server_takes_images_and_texts_in_any_mix(tracked_run, database, tmp_path):
    encoder = Encoder(clipsieve.run(tracked_run, until="publish")["train"].path, "fp32")
    (red, blue), (text,) = encoder.heads.embed(encoder.image_files(FILES), encoder.captions([TEXT]))
    (tmp_path / "red.png").write_bytes(FILES[0])

    def check(answer, column, expected):
        assert answer.status_code == 200 and "NaN" not in answer.text, answer.text[-300:]
        for row, vector in zip(answer.json()["predictions"], expected, strict=True):
            assert row[column] is None if vector is None else np.allclose(row[column], vector, atol=1e-5)

    with served("models:/clipsieve@candidate", database) as ask:
        for form in FORMS:
            answer = ask(form | {"params": {"classes": ["red", "blue"]}})
            check(answer, "image_embedding", [red, None, blue])
            check(answer, "text_embedding", [None, text, text])
            assert [row["label"] is None for row in answer.json()["predictions"]] == [False, True, False]

        check(ask({"inputs": {"image": [RED, BLUE]}}), "image_embedding", [red, blue])
        check(ask({"inputs": {"text": [TEXT]}}), "text_embedding", [text])
        check(ask({"dataframe_records": [{"image": None, "text": TEXT}]}), "image_embedding", [None])
        for image in (RED, f"data:image/png;base64,{RED}", base64.encodebytes(FILES[0]).decode()):
            check(ask({"inputs": {"image": image}}), "image_embedding", [red])

        for rows in ([{"image": str(tmp_path / "red.png")}], [{"image": "é"}], [{"text": TEXT}, {"text": None}]):
            refused = ask({"inputs": rows})
            assert (refused.status_code, "image" in refused.json()["message"]) == (400, True)
