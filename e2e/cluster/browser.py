"""Airflow and MLflow in Chromium: fill in the forms, approve, and look at the registry."""

import shutil
from pathlib import Path
from typing import Any

from cluster import AIRFLOW, MLFLOW, Airflow, Run, passed, password
from playwright.sync_api import Page, expect, sync_playwright

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-gpu", "--disable-sync"]
PATIENCE_MS = 120_000
WINDOW = {"width": 1280, "height": 800}


def trigger_and_approve(form: dict[str, Any], promote_overrides: list[str], screenshots: Path) -> None:
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        login = {"username": "admin", "password": password("mlflow"), "origin": MLFLOW}
        page = browser.new_page(viewport=WINDOW, http_credentials=login, locale="en-US")
        page.set_default_timeout(PATIENCE_MS)
        # With only loopback the browser says that it is offline, and the pages would wait for that to change.
        page.add_init_script("Object.defineProperty(navigator, 'onLine', {value: true})")
        try:
            _log_in(page)
            run = _trigger(page, "adapt", form, screenshots / "airflow-form.png")
            passed("a run from the form succeeds", run.end() == "success")
            passed("it held no GPU for finished work", run.result("train") == {"cached": True})

            run = _trigger(page, "promote", {"overrides": promote_overrides})
            run.await_approval()
            page.goto(f"{run.page}/tasks/approve/required_actions")
            expect(approve := page.get_by_role("button", name="Approve", exact=True)).to_be_visible()
            page.screenshot(path=screenshots / "airflow-approval.png")
            approve.click()
            page.wait_for_timeout(3000)
            page.goto("about:blank")  # an open page keeps the server busy
            passed("the approved promotion succeeds", run.end() == "success")

            page.goto(f"{MLFLOW}/#/models/clipsieve")
            expect(page.get_by_text("champion").first).to_be_visible()
            page.screenshot(path=screenshots / "mlflow-champion.png")
        except Exception:
            page.screenshot(path=screenshots / "failure.png")
            raise


def _log_in(page: Page) -> None:
    page.goto(AIRFLOW)
    page.locator("input[name=username]").fill("admin")
    page.locator("input[name=password]").fill(password("airflow"))
    page.locator("button[type=submit]").click()
    page.wait_for_url(f"{AIRFLOW}/")


def _trigger(page: Page, dag: str, form: dict[str, Any], screenshot: Path | None = None) -> Run:
    page.goto(f"{AIRFLOW}/dags/clipsieve_{dag}")
    page.get_by_role("button", name="Trigger").first.click()
    for name, value in form.items():
        field = page.locator(f"[name=element_{name}]")
        field.fill("\n".join(value) if name == "overrides" else str(value))
        field.blur()
    if screenshot:
        page.set_viewport_size({"width": 1280, "height": 1400})
        page.get_by_role("dialog").screenshot(path=screenshot)
        page.set_viewport_size(WINDOW)
    with page.expect_response(lambda answer: answer.request.method == "POST" and answer.url.endswith("/dagRuns")):
        page.get_by_role("dialog").get_by_role("button", name="Trigger").click()
    page.goto("about:blank")
    return Airflow().latest(dag)
