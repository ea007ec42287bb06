from contextlib import ExitStack

import pytest

import clipsieve
import toy
from clipsieve.review.server import build_app
from clipsieve.settings.load import load_settings
from clipsieve.stages.review import open_review


class Tab:
    """Makes the calls that the page makes."""

    def __init__(self, run):
        self.run, self.client = run, build_app(run, "token").test_client()

    def __call__(self, name, /, status=200, **arguments):
        response = self.client.post(f"/token/api/{name}", json=arguments)
        assert response.status_code == status, response.json
        return response.json

    def find(self, **query):
        """Every card."""
        found = self("find", query=query)
        while len(found["cards"]) < found["total"]:
            found["cards"] += self("cards", search=found["search"], start=len(found["cards"]))["cards"]
        return found["cards"]

    def decide(self, cards, kind, status=200, **change):
        return self("decide", status, rows=[card["row"] for card in cards], change={"kind": kind} | change)


@pytest.fixture
def open_tab():
    """Each tab has a server of its own, as two people would."""
    with ExitStack() as stack:

        def open_(settings, reviewer="Ada"):
            run = stack.enter_context(open_review(load_settings(None, settings), reviewer))
            stack.enter_context(run.preparing())
            run._space.result()
            return Tab(run)

        yield open_


@pytest.fixture(scope="session")
def embedded_images(tmp_path_factory, tiny_siglip):
    """120 pairs, a duplicate, a copy of a test image and an unreadable image."""
    folder = tmp_path_factory.mktemp("review")
    pairs = [(uid, image, f"{text} No.{number}") for number, (uid, image, text) in enumerate(toy.colour_pairs(120))]
    pairs += [("twin", *pairs[0][1:]), ("leak", toy.colour_image("red", 10_000), "a leak"), ("broken", b"?", "broken")]
    settings = {
        "workdir": str(folder / "work"),
        "model.name": tiny_siglip,
        "pool.path": toy.write_shards(folder / "pool", pairs),
        "target.path": toy.write_shards(folder / "target", toy.colour_pairs(24, first=1000)),
        "evaluate.path": toy.write_benchmark(folder / "colours"),
        "hygiene.captions": False,
        "select.fraction": 0.25,
        "tracking.enabled": False,
    }
    clipsieve.run(settings, until="select")
    return settings


@pytest.fixture
def images(embedded_images, tmp_path):
    return embedded_images | {"select.decisions": str(tmp_path / "decisions.csv")}


@pytest.fixture
def tab(open_tab, images):
    return open_tab(images)
