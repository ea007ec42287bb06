"""Reviews a subset in Chromium, runs again, and checks that the new version differs by exactly those decisions.

    python e2e/review.py FOLDER

It makes a git and DVC repository in FOLDER, with a generated pool and a tiny model.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"
sys.path.extend(str(Path(__file__).parents[1] / folder) for folder in (".", "tests"))

import pyarrow.parquet as pq
from perf.common import chromium, reviewing
from playwright.sync_api import Locator, Page, expect

import toy

MARKUP = '<img src=x onerror="document.title=1"> & {{ 7 * 7 }}'
MENDED = f'=a mended caption, with "quotes" and {MARKUP}'
expect.set_options(timeout=60_000)


def clipsieve(*arguments: str) -> str:
    command = [sys.executable, "-m", "clipsieve", *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def write_project(folder: Path) -> None:
    pairs = [(uid, image, f"{text} {MARKUP}") for uid, image, text in toy.colour_pairs(300)]
    image = toy.colour_image("red", 5000)
    pairs += [(f"{digit * 32}", image, "a rare Sarcoma") for digit in "0f"]  # hygiene drops the second
    settings = {
        "model": {"name": toy.write_model(folder / "model", toy.MODELS["siglip"], toy.SQUASH)},
        "pool": {"path": toy.write_shards(folder / "pool", pairs)},
        "target": {"path": toy.write_shards(folder / "target", toy.colour_pairs(40, first=1000))},
        "hygiene": {"captions": False},
        "select": {"fraction": 0.2},
        "version": {"name": "colours"},
        "tracking": {"enabled": False},
    }
    clipsieve("init", ".")
    Path("params.yaml").write_text(json.dumps(settings))


def run(*arguments: str) -> set[str]:
    """The subset's uids."""
    stages = json.loads(clipsieve("run", "--until", "version", "--json", *arguments))
    return set(pq.read_table(Path(stages["select"]["path"], "subset.parquet"))["uid"].to_pylist())


def uids(cards: Locator) -> list[str]:
    return cards.evaluate_all("cards => cards.map(card => card.dataset.uid)")


def tick(page: Page, label: str, pairs: int) -> None:
    page.locator("nav label").filter(has=page.get_by_text(label, exact=True)).click()
    expect(page.locator("#total")).to_have_text(f"{pairs} pair{'s' * (pairs != 1)}")


def review(page: Page, other_tab: Page) -> tuple[str, str, list[str]]:
    """The uids of the pair that is kept, of the one whose caption is mended, and of those that are dropped."""
    cards, saved = page.locator(".card"), page.locator("#saved")
    page.keyboard.press("/")
    page.keyboard.type("sarcoma\n")
    expect(cards).to_have_count(2)
    twin, kept = (cards.filter(**{which: "Near-duplicate"}) for which in ("has_not_text", "has_text"))
    kept.click()
    expect(page.locator("#why")).to_contain_text("Its twin")
    page.locator("#keep").click()
    expect(kept.locator(".verdict")).to_have_text("Keep")
    (kept_uid,), other_picks = uids(kept), 60 - twin.filter(has_text="Selected").count()

    page.locator("#search [name=text]").fill("patch")
    tick(page, "In the subset", other_picks)
    cards.first.click()
    page.keyboard.press("e")
    page.keyboard.press("Control+a")
    page.keyboard.type(f"{MENDED}\n")
    expect(cards.first.locator(".caption")).to_have_text(MENDED)

    # Four by key, with a fifth that is undone; three as a selection; three by mouse in the other tab.
    for key in ("ArrowRight", *"ddddd", "z"):
        page.keyboard.press(key)
    cards.nth(5).click()
    cards.nth(7).click(modifiers=["Shift"])
    page.keyboard.press("d")
    mended_uid, *dropped = uids(cards)[:11]
    for uid in dropped[7:]:
        other_tab.locator(f"[data-uid='{uid}'] .tick").click()
    other_tab.locator("#drop").click()
    expect(page.locator(".card[data-action=drop]")).to_have_count(10)
    expect(saved).to_have_text("Saved")
    return kept_uid, mended_uid, dropped


def browsing(page: Page) -> Iterator[tuple[str, bool]]:
    cards, total = page.locator(".card"), page.locator("#total")
    while cards.count() < 302:
        loaded = cards.count()
        page.locator("#end").scroll_into_view_if_needed()
        expect(cards.nth(loaded)).to_be_attached()
    yield "scrolling shows every pair once", len(set(uids(cards))) == cards.count() == 302

    cards.nth(3).click()
    liked = uids(cards)[3]
    expect(page.locator("#map-hint")).to_contain_text("Drag")
    page.keyboard.press("m")
    expect(total).to_contain_text("The nearest")
    yield "more like this begins with the pair itself", uids(cards)[0] == liked
    page.locator(".chip").click()
    expect(total).to_have_text("302 pairs")

    canvas = page.locator("canvas")
    canvas.drag_to(canvas, source_position={"x": 12, "y": 12}, target_position={"x": 120, "y": 220})
    expect(page.locator(".chip")).to_contain_text("area")
    yield "an area of the map holds a part of the pool", 0 < int(total.inner_text().split()[0]) < 302

    page.get_by_text("Pictures", exact=True).click()
    page.locator("#search [name=text]").fill("a red patch")
    page.keyboard.press("Enter")
    expect(total).to_contain_text("The nearest")
    page.wait_for_function("() => document.querySelector('.card img').naturalWidth === 40")


def checks(folder: Path) -> Iterator[tuple[str, bool]]:
    write_project(folder)
    before, setting = run(), "--set=select.decisions=decisions.csv"
    with reviewing(setting, "--reviewer=Ada") as (_, address), chromium() as browser:
        requests, errors = [], []
        context = browser.new_context(viewport={"width": 1500, "height": 950})
        context.on("request", lambda request: requests.append(request.url))
        context.on("weberror", errors.append)
        page, other_tab = context.new_page(), context.new_page()
        for tab in (page, other_tab):
            tab.goto(address)
            expect(tab.locator("#total")).to_have_text("302 pairs")
        kept, mended, dropped = review(page, other_tab)

        page.reload()
        tick(page, "Drop", 10)
        yield "after a reload, the ten drops are there", set(uids(page.locator(".card"))) == set(dropped)
        tick(page, "Keep", 11)
        tick(page, "Caption edited", 12)
        caption = page.locator(f"[data-uid='{mended}'] .caption")
        yield "and the caption, as text", caption.inner_text() == MENDED and not page.locator(".caption *").count()
        page.reload()
        expect(page.locator("#total")).to_have_text("302 pairs")
        yield from browsing(page)
        yield f"all {len(requests)} requests went to the server", all(url.startswith(address) for url in requests)
        yield "no script failed", not errors

    after = run(setting)
    replacements = after - before - {kept}
    yield "the run removes exactly the ten", before - after == set(dropped)
    yield "and adds the kept pair and ten replacements", kept in after - before and len(replacements) == 10
    diff = json.loads(clipsieve("subset", "diff", "colours@v1", "colours@v2", "--json"))["pairs"]
    expected = dict.fromkeys(dropped, ("removed", "dropped_by_decision")) | {kept: ("added", "kept_by_decision")}
    expected |= dict.fromkeys(replacements, ("added", "replacement"))
    (caption,) = [pair for pair in diff if pair["uid"] == mended]
    others = {pair["uid"]: (pair["change"], pair["reason"]) for pair in diff if pair is not caption}
    yield "the diff gives each of those with its reason, and no other", others == expected
    yield "and the caption before and after", caption["caption"] == MENDED and "patch" in caption["caption_before"]


def main(folder: Path) -> None:
    folder.mkdir(parents=True)
    os.chdir(folder)
    os.environ["DVC_SITE_CACHE_DIR"] = str(folder / "dvc-site")
    failed = False
    for claim, holds in checks(folder):
        print(f"{'ok' if holds else 'FAILED'}: {claim}", flush=True)
        failed |= not holds
    sys.exit(failed)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
