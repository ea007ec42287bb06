"""Airflow and MLflow in Chromium: fill in the forms, approve, and look at the registry."""

from pathlib import Path
from typing import Any

from cluster import AIRFLOW, APPROVER, MLFLOW, USER, Airflow, Run, passed, secret
from perf.common import chromium
from playwright.sync_api import Browser, Page, expect

from clipsieve.errors import MLFLOW_VIEW

PATIENCE_MS = 120_000
WINDOW = {"width": 1280, "height": 800}


def trigger_and_approve(form: dict[str, Any], promotion: dict[str, Any], screenshots: Path) -> None:
    expect.set_options(timeout=PATIENCE_MS)
    with chromium() as browser:
        page = _log_in(browser, USER)
        try:
            run = _trigger(page, "adapt", form, screenshots / "airflow-form.png")
            passed("a run from the form succeeds", run.end() == "success")
            passed("it held no GPU for finished work", run.result("train") == {"cached": True})

            run = _trigger(page, "promote", promotion)
            run.await_approval()
            page = _log_in(browser, APPROVER)
            page.goto(f"{run.page}/tasks/approve/required_actions")
            expect(approve := page.get_by_role("button", name="Approve", exact=True)).to_be_visible()
            page.screenshot(path=screenshots / "airflow-approval.png")
            approve.click()
            page.wait_for_timeout(3000)
            page.goto("about:blank")  # an open page keeps the server busy
            passed("the approved promotion succeeds", run.end() == "success")

            page.goto(f"{MLFLOW}/#/models/clipsieve{MLFLOW_VIEW}")
            expect(page.get_by_text("champion").first).to_be_visible()
            page.screenshot(path=screenshots / "mlflow-champion.png")
        except Exception:
            page.screenshot(path=screenshots / "failure.png")
            raise


def _log_in(browser: Browser, user: str) -> Page:
    reader = {"username": "reader", "password": secret("mlflow-reader-password"), "origin": MLFLOW}
    page = browser.new_page(viewport=WINDOW, http_credentials=reader, locale="en-US")
    page.set_default_timeout(PATIENCE_MS)
    # With only loopback the browser says that it is offline, and the pages would wait for that to change.
    page.add_init_script("Object.defineProperty(navigator, 'onLine', {value: true})")
    page.goto(AIRFLOW)
    page.locator("input[name=username]").fill(user)
    page.locator("input[name=password]").fill(secret(f"airflow-user-{user}"))
    page.locator("button[type=submit]").click()
    page.wait_for_url(f"{AIRFLOW}/")
    return page


def _trigger(page: Page, dag: str, form: dict[str, Any], screenshot: Path | None = None) -> Run:
    page.goto(f"{AIRFLOW}/dags/clipsieve_{dag}")
    page.get_by_role("button", name="Trigger").first.click()
    for name, value in form.items():
        field = page.locator(f"[name=element_{name}]")
        field.fill("\n".join(value) if name == "overrides" else str(value))
        field.blur()
    if screenshot:
        page.set_viewport_size({"width": 1280, "height": 2400})
        page.get_by_role("dialog").screenshot(path=screenshot)
        page.set_viewport_size(WINDOW)
    with page.expect_response(lambda answer: answer.request.method == "POST" and answer.url.endswith("/dagRuns")):
        page.get_by_role("dialog").get_by_role("button", name="Trigger").click()
    page.goto("about:blank")
    return Airflow().latest(dag)
