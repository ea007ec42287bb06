"""`clipsieve up` on loopback, and its Airflow as a person in Chromium and a script over the API see it."""

import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import requests
from playwright.sync_api import Browser, Locator, Page

PATIENCE_SECONDS = 1200
SECONDS_AWAY = 15
WINDOW = {"width": 1280, "height": 900}

T = TypeVar("T")


def wait_for(what: str, look: Callable[[], T | None]) -> T:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (found := look()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(3)
    return found


def free_ports() -> list[str]:
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        return [f"--airflow-port={first.getsockname()[1]}", f"--mlflow-port={second.getsockname()[1]}"]


@contextmanager
def clipsieve_up(*options: str) -> Iterator["Api"]:
    """It is stopped as by Ctrl-C, pressed twice."""
    with subprocess.Popen([sys.executable, "-m", "clipsieve", "up", *options], stdout=subprocess.PIPE, text=True) as up:
        try:
            _, url, *_, password = up.stdout.readline().split()
            yield Api(url, password)
        finally:
            for _ in range(2):
                up.send_signal(signal.SIGINT)
                time.sleep(1)


class Api:
    def __init__(self, url: str, password: str) -> None:
        self.url, self.password = url, password
        login = requests.post(f"{url}/auth/token", json={"username": "admin", "password": password})
        self.headers = {"Authorization": f"Bearer {login.json()['access_token']}", "Accept": "application/json"}

    def call(self, method: str, path: str, body: object = None) -> Any:
        return requests.request(method, f"{self.url}/api/v2/dags/{path}", json=body, headers=self.headers).json()

    def trigger(self, dag: str, form: dict[str, object]) -> Any:
        return self.call("POST", f"clipsieve_{dag}/dagRuns", {"logical_date": None, "conf": form})

    def wait(self, path: str, *states: str) -> Any:
        """For a run or a task to be in one of the states."""
        return wait_for(f"{path} to be {states}", lambda: (it := self.call("GET", path)).get("state") in states and it)


def path_of(run: Any) -> str:
    return f"{run['dag_id']}/dagRuns/{run['dag_run_id']}"


class Person:
    """Knows the address and the password that `clipsieve up` printed, and otherwise only what the screens show."""

    def __init__(self, browser: Browser, url: str, password: str) -> None:
        self.url, self.page = url, browser.new_context(viewport=WINDOW, locale="en-US").new_page()
        self.page.context.set_default_timeout(PATIENCE_SECONDS * 1000)
        # With only loopback the browser says that it is offline, and the pages would wait for that to change.
        self.page.context.add_init_script("Object.defineProperty(navigator, 'onLine', {value: true})")
        self.page.goto(url)
        self.page.locator("input[name=username]").fill("admin")
        self.page.locator("input[name=password]").fill(password)
        self.page.locator("button[type=submit]").click()
        self.page.wait_for_url(f"{url}/")

    def look_away(self) -> None:
        self.page.goto("about:blank")  # an open page keeps the server busy

    def trigger(self, dag: str, form: dict[str, str], picture: Path | None = None) -> Any:
        """Types into the fields with these labels, key by key. Gives the answer: the run, or why there is none."""
        page = self.page
        page.goto(f"{self.url}/dags/{dag}")
        page.get_by_role("button", name="Trigger").first.click()
        for label, text in form.items():
            self.field(label).clear()
            self.field(label).press_sequentially(text)
            self.field(label).blur()
        if picture:
            page.set_viewport_size({"width": 1280, "height": 2400})
            page.get_by_role("dialog").screenshot(path=picture)
            page.set_viewport_size(WINDOW)
        with page.expect_response(lambda sent: sent.request.method == "POST" and "/dagRuns" in sent.url) as answer:
            page.get_by_role("dialog").get_by_role("button", name="Trigger").click()
        return answer.value.json()

    def field(self, label: str) -> Locator:
        labelled = self.page.locator("label", has_text=re.compile(rf"^\s*{label}\s*$"))
        return self.page.get_by_role("group").filter(has=labelled).last.locator("input, textarea").first

    def see_run_end(self) -> str:
        """On a run's page, which Airflow opens after a trigger."""
        self.page.wait_for_url("**/runs/**")
        self.run_page = re.match(r".*?/runs/[^/?]+", self.page.url)[0]
        badge = self.page.get_by_test_id("header-card").get_by_test_id("state-badge").first
        self.come_back_until(self.run_page, lambda: badge.inner_text() in ("Success", "Failed"))
        return badge.inner_text()

    def come_back_until(self, url: str, is_so: Callable[[], object]) -> None:
        def glance() -> object:
            self.look_away()
            time.sleep(SECONDS_AWAY)
            self.page.goto(url)
            return is_so()

        wait_for(f"a change at {url}", glance)

    def read_log(self, task: str, up_to: str) -> str:
        """Of a task of the last run that was seen, once those words are on the screen."""
        self.page.goto(f"{self.run_page}/tasks/{task}")
        self.page.get_by_text(up_to).first.wait_for()
        return self.page.locator("body").inner_text()

    def open_question(self) -> str:
        """Under Required Actions. Gives all that the approver then reads."""
        listing = self.page.get_by_text(re.compile("No Required Actions found|Make version")).first
        pending = f"{self.url}/required_actions?response_received=false"
        self.come_back_until(pending, lambda: "Make version" in listing.inner_text())
        self.page.get_by_role("link", name="approve", exact=True).first.click()
        self.page.get_by_role("button", name="Approve", exact=True).wait_for()
        return self.page.locator("body").inner_text()

    def answer(self, button: str, reason: str) -> None:
        self.field("Reason").fill(reason)
        self.field("Reason").blur()
        with self.page.expect_response(lambda sent: sent.request.method == "PATCH"):
            self.page.get_by_role("button", name=button, exact=True).click()

    @contextmanager
    def follow(self, link: str) -> Iterator[Page]:
        page = self.page.context.new_page()
        page.goto(self.page.get_by_role("link", name=link, exact=True).first.get_attribute("href"))
        yield page
        page.close()
