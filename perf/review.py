"""How fast `clipsieve review` opens and answers in Chromium, and its server's peak memory, on generated embeddings.

    python perf/review.py [--rows 2000000] [--folder FOLDER]

Two million rows need 14 GB of disk. A FOLDER keeps them, and the run, for the next time.
"""

import argparse
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from common import chromium, local_model, reviewing, run_clipsieve, write_embeddings
from playwright.sync_api import Browser, Page

from clipsieve.orchestration.deployment import set_arguments
from clipsieve.settings.inputs import Model

WORDS_PER_CAPTION, VOCABULARY = 16, 20_000
PATIENCE_MILLISECONDS = 1_800_000


def write_pool(folder: Path, rows: int) -> None:
    """With captions of about 110 characters, whose words are unevenly common, and two columns of its own."""
    write_embeddings(folder, rows, seed=1)
    chance, letters = np.random.default_rng(0), list("etaoinshrdlcumwfgypb")
    made_up = ("".join(chance.choice(letters, chance.integers(3, 10))) for _ in range(VOCABULARY))
    words = pa.array(["of", "the", "Left", "lung", *made_up])
    popularity = 1 / np.arange(3, len(words) + 3)
    for file in folder.glob("*.parquet"):
        uids = pq.read_table(file)["uid"]
        places = chance.choice(len(words), (WORDS_PER_CAPTION, len(uids)), p=popularity / popularity.sum())
        captions = pc.binary_join_element_wise(*map(words.take, places), " ")
        own = {"site": chance.choice(list("ABCDEFGH"), len(uids)), "age": chance.integers(100, size=len(uids))}
        pq.write_table(pa.table({"uid": uids, "text": captions} | own), file)


def actions(page: Page) -> dict[str, Callable[[], object]]:
    def search(text: str) -> None:
        page.locator("#search [name=text]").fill(text)
        page.keyboard.press("Enter")

    def at_least(column: str, value: str) -> None:
        page.get_by_label(f"Lowest {column}").fill(value)
        page.keyboard.press("Enter")

    def tick(label: str) -> None:
        page.locator("nav").get_by_text(label, exact=True).click()

    canvas = page.locator("canvas")
    area = {"source_position": {"x": 10, "y": 10}, "target_position": {"x": 200, "y": 200}}
    return {
        "search for a common word": partial(search, "the"),
        "search for three words": partial(search, "left lung of"),
        "search for an absent word": partial(search, "pneumothorax"),
        "clear the search": partial(search, ""),
        "more like this": partial(page.keyboard.press, "m"),
        "switch to pictures": page.get_by_text("Pictures", exact=True).click,
        "search for pictures": partial(search, "a chest X-ray"),
        "clear that search": partial(search, ""),
        "sort by a score": partial(page.locator("#order").select_option, label="Lowest clip_score first"),
        "filter by a score": partial(at_least, "clip_score", "0.1"),
        "filter by a column": partial(tick, "C"),
        "filter by the map": partial(canvas.drag_to, canvas, **area),
        "filter by fate": partial(tick, "In the subset"),
    }


def show(what: str, started: float, processor_seconds: float) -> None:
    print(
        f"{what:42} {time.perf_counter() - started:6.2f} s, of the server's CPU {processor_seconds:6.2f} s", flush=True
    )


def visit(browser: Browser, arguments: list[str], when: str) -> None:
    page = browser.new_page(viewport={"width": 1500, "height": 950})
    page.set_default_timeout(PATIENCE_MILLISECONDS)
    started = time.perf_counter()
    with reviewing(*arguments) as (pid, address):
        server, listening = psutil.Process(pid), time.perf_counter()

        def processor() -> float:
            return sum(server.cpu_times()[:2])

        def settle() -> None:
            """Until the server has been idle for a second."""
            before = -1.0
            while (now := processor()) > before + 0.02:
                before = now
                page.wait_for_timeout(1000)

        before = processor()
        page.goto(address)
        page.locator(".card").first.wait_for()
        show(f"{when}: from the command to the grid", started, processor())
        show(f"{when}: from the address to the grid", listening, processor() - before)
        page.get_by_text("Drag to pick an area").wait_for()
        show(f"{when}: from the command to the map", started, processor())
        for column in ("clip_score", "site"):
            page.locator("#add-column").select_option(column)
        for name, act in actions(page).items():
            settle()
            started, before = time.perf_counter(), processor()
            with page.expect_response("**/api/find") as answer:
                act()
            assert answer.value.ok, answer.value.text()
            page.locator("main[aria-busy=false]").wait_for()
            show(f"  {name} ({answer.value.json()['total']:,})", started, processor() - before)
        status = Path(f"/proc/{pid}/status").read_text()
        print(
            f"{when}: peak memory, with mapped files, {int(status.split('VmHWM:')[1].split()[0]) * 1024 / 1e9:.2f} GB"
        )
    page.close()


def main(folder: Path, rows: int) -> None:
    if not (folder / "target").exists():
        write_pool(folder / "pool", rows)
        write_embeddings(folder / "target", 500, seed=2, topics=20)
    settings = {
        "workdir": str(folder / "work"),
        "model.name": local_model(Model().name, folder),
        **{f"{role}.path": str(folder / role) for role in ("pool", "target")},
        **{f"{role}.embeddings": "made" for role in ("pool", "target")},
        "hygiene.duplicates": False,
        "hygiene.captions": False,
        "select.method": "clip",
        "tracking.enabled": False,
    }
    run_clipsieve(settings, "select")
    for made_by_a_review in (folder / "work" / "artifacts").glob("review_*"):
        shutil.rmtree(made_by_a_review)
    with chromium() as browser:
        for when in ("first", "again"):
            visit(browser, ["-p", os.devnull, *set_arguments(settings)], when)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--folder", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main((arguments.folder or Path(scratch)).resolve(), arguments.rows)
