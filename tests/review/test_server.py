import io
import socket
import threading
from pathlib import Path
from urllib.parse import urlsplit

import httpx
from PIL import Image

import clipsieve
from clipsieve.readers.decisions import read_decisions
from clipsieve.review.server import PAGE, listening


def test_nothing_is_served_without_the_token(tab):
    assert tab.client.get("/token/").status_code == 200
    for path in ("/", "/wrong/", "/tökén/app.js", "/wrong/pictures/pool/0", "/pictures/pool/0"):
        assert tab.client.get(path).status_code == 403, path
    assert tab.client.post("/wrong/api/decide", json={"rows": [0], "change": {"kind": "drop"}}).status_code == 403
    assert not tab.run.saved().by_uid


def test_the_server_listens_on_loopback_under_a_fresh_token(tab):
    addresses = []
    for _ in range(2):
        with listening(tab.run, 0) as (server, address):
            threading.Thread(target=server.serve_forever, args=[0.01]).start()
            page = httpx.get(address, trust_env=False)
            server.shutdown()
        assert (server.server_address[0], page.status_code) == ("127.0.0.1", 200)
        assert page.headers["Cache-Control"] == "no-store"
        assert page.headers["Content-Security-Policy"].startswith("default-src 'self'")
        addresses.append(urlsplit(address).path)
    assert addresses[0] != addresses[1]


def test_the_page_names_no_other_host_and_writes_no_markup():
    for file in PAGE.iterdir():
        text = file.read_text(encoding="utf-8")
        assert not [mark for mark in ("://", "innerHTML", "outerHTML", "insertAdjacentHTML") if mark in text], file.name


def test_pictures_are_fresh_jpegs(tab):
    card = tab.find()[0]
    for size in ("", "?large", "?whole"):
        picture = Image.open(io.BytesIO(tab.client.get(f"/token/{card['picture']}{size}").data))
        assert (picture.format, picture.size) == ("JPEG", (40, 36))
    assert tab.client.get("/token/pictures/pool/999").status_code == 404


def test_a_wrong_call_gets_a_message(tab):
    assert "no column" in tab("find", 400, query={"order": "none"})["error"]
    assert "expired" in tab("cards", 400, search=99, start=0)["error"]
    tab("find", 400, query={"colour": "red"})
    tab("explain", 400, row=-1)
    tab("explain", 404, row=999)
    tab("_found", 404, search=0)


def test_every_pair_has_a_card_and_an_explanation(tab, images):
    cards, table = tab.find(), clipsieve.pairs(images).to_pylist()
    shown = [(card["uid"], card["reason"]["name"]) for card in sorted(cards, key=lambda it: it["row"])]
    assert shown == [(pair["uid"], pair["reason"]) for pair in table]
    assert tab.find(words="no.27")[0]["origin"] == "0002 in 00001.tar"
    assert all(tab("explain", row=card["row"])["why"] for card in cards)
    assert [fate["label"] for fate in tab("run")["fates"]] == ["In the subset", "Left out", "Rejected", "Not embedded"]


def test_an_explanation_shows_the_twin_the_benchmark_or_the_nearest_target_pair(tab):
    (duplicate,), (leak,) = tab.find(reasons=["duplicate"]), tab.find(reasons=["test_copy"])
    twin, nearest = tab("explain", row=duplicate["row"])["related"]
    assert (twin["title"], twin["caption"]) == ("Its twin", duplicate["caption"])
    assert tab.client.get(f"/token/{nearest['picture']}").status_code == 200
    assert "colours" in tab("explain", row=leak["row"])["why"]
    assert "coverage, picked it at rank 0" in tab("explain", row=tab.find(order="rank")[0]["row"])["why"]


def test_a_target_of_names_explains_pairs_by_the_nearest_name(open_tab, images, tmp_path):
    (tmp_path / "names.txt").write_text("red\nblue\n")
    named = images | {"target.path": str(tmp_path / "names.txt"), "select.decisions": None}
    clipsieve.run(named, until="embed")
    tab = open_tab(named)
    (nearest,) = tab("explain", row=tab.find(order="rank")[0]["row"])["related"][-1:]
    assert nearest["caption"] in ("red", "blue") and "name" in nearest["title"]
    assert tab.client.get(f"/token/{nearest['picture']}").status_code == 200


def test_the_command_explains_what_stops_it(command, images, image_run):
    early = command("review", settings=image_run | {"select.decisions": "new/decisions.csv"})
    assert early.status == 2 and "clipsieve run --until embed" in early.err
    assert read_decisions("new/decisions.csv") == {}  # or that run would stop too
    with socket.create_server(("127.0.0.1", 0)) as taken:
        busy = command("review", "--port", taken.getsockname()[1], settings=images)
    assert busy.status == 2 and "--port" in busy.err


def test_without_the_setting_the_page_says_that_no_run_reads_its_file(open_tab, stored_run):
    clipsieve.run(stored_run, until="embed")
    tab = open_tab(stored_run)
    assert tab("run")["notice"].endswith(f"select.decisions to {Path('work/decisions.csv').resolve()}")
    assert tab.decide(tab.find()[:1], "drop")["changed"] == 1
