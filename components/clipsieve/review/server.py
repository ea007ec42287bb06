"""Serves the page on loopback. Every address begins with a token, so other users and other sites reach nothing."""

import logging
import secrets
import socket
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from flask import Flask, Response, abort, request, send_from_directory
from pydantic import Field, ValidationError, validate_call
from werkzeug.exceptions import HTTPException
from werkzeug.serving import BaseWSGIServer, make_server

from clipsieve.errors import ServiceError, UserError, redact
from clipsieve.report.cards import small_jpeg
from clipsieve.report.page import TEMPLATES
from clipsieve.review import views
from clipsieve.review.edits import Change, Editor, essence
from clipsieve.review.run import ReviewedRun
from clipsieve.review.search import Found, Query, find
from clipsieve.review.views import Json

HOST = "127.0.0.1"
PAGE = Path(__file__).with_name("page")
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; form-action 'none'",
    "Cache-Control": "no-store",  # or the browser would keep patients' pictures on its disk
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
SIDES = {"": 360, "large": 720, "whole": 8192}  # in pixels, by the query of a picture's address
REMEMBERED_SEARCHES, REMEMBERED_ROWS, REMEMBERED_PICTURES = 1000, 2**25, 1024
MOST_SELECTED = 20_000

Place = Annotated[int, Field(ge=0)]


class Calls:
    """Each public method answers a POST to `api/NAME`, whose JSON holds its arguments."""

    def __init__(self, run: ReviewedRun) -> None:
        self._run, self._numbers = run, count()
        self._searches: OrderedDict[int, Found] = OrderedDict()

    def run(self) -> Json:
        return views.overview(self._run)

    def state(self) -> Json:
        return views.state(self._run)

    def column(self, name: str) -> Json:
        return self._run.table.describe(name)

    def find(self, query: Query) -> Json:
        searches, found = self._searches, find(self._run, query)
        while (
            len(searches) >= REMEMBERED_SEARCHES or sum(len(it.rows) for it in [*searches.values()]) > REMEMBERED_ROWS
        ):
            searches.popitem(last=False)
        searches[number := next(self._numbers)] = found
        return {"search": number, "total": len(found.rows), "counts": found.counts} | self.cards(number, 0)

    def cards(self, search: int, start: Place) -> Json:
        return {"cards": views.cards(self._run, self._found(search), start)}

    def rows(self, search: int) -> Json:
        if len(rows := self._found(search).rows) > MOST_SELECTED:
            raise UserError(f"Up to {MOST_SELECTED:,} pairs can be selected at once. Add a filter.")
        return {"rows": rows.tolist()}

    def map(self, search: int) -> Json:
        return views.map_layers(self._run, self._found(search))

    def explain(self, row: Place) -> Json:
        return views.explanation(self._run, *self._existing([row]))

    def decisions(self, uids: list[str]) -> Json:
        decisions = self._run.saved().by_uid
        return {"decisions": [essence(decisions.get(uid)) for uid in uids]}

    def decide(self, rows: Annotated[list[Place], Field(max_length=MOST_SELECTED)], change: Change) -> Json:
        pairs = self._run.table.records(self._existing(rows), list(Editor.COLUMNS))
        return asdict(self._run.editor.make(pairs, change))

    def undo(self, edit: int) -> Json:
        return asdict(self._run.editor.undo(edit))

    def _found(self, search: int) -> Found:
        if search not in self._searches:
            raise UserError("This list has expired. Reload the page.")
        self._searches.move_to_end(search)
        return self._searches[search]

    def _existing(self, rows: list[int]) -> list[int]:
        return rows if max(rows, default=0) < len(self._run.table) else abort(404)


def build_app(run: ReviewedRun, token: str) -> Flask:
    app, calls = Flask(__name__, static_folder=None), Calls(run)
    api = {name: validate_call(getattr(calls, name)) for name in vars(Calls) if not name.startswith("_")}
    sides = {"pool": run.pool, "target": run.domain}

    @app.url_value_preprocessor
    def require_token(_endpoint: str | None, values: dict[str, Any] | None) -> None:
        if not secrets.compare_digest((values or {}).pop("token", "").encode(), token.encode()):
            abort(403, "Open the whole address that `clipsieve review` printed.")

    @app.get("/<token>/", defaults={"name": "index.html"})
    @app.get("/<token>/<name>")
    def page(name: str) -> Response:
        if name == "palette.css":
            return Response(TEMPLATES.get_template(name).render(), mimetype="text/css")
        return send_from_directory(PAGE, name)

    def jpeg(side: str, row: int, pixels: int) -> bytes:
        features = sides.get(side)
        return (
            small_jpeg(features.images(np.array([row]))[0], pixels) if features and row < len(features) else abort(404)
        )

    remembered = lru_cache(REMEMBERED_PICTURES)(jpeg)

    @app.get("/<token>/pictures/<side>/<int:row>")
    def picture(side: str, row: int) -> Response:
        size = request.query_string.decode(errors="replace")
        return Response((jpeg if size else remembered)(side, row, SIDES.get(size) or abort(404)), mimetype="image/jpeg")

    @app.post("/<token>/api/<name>")
    def answer(name: str) -> Json:
        if name not in api or not isinstance(request.json, dict):
            abort(404)
        return dict(api[name](**request.json))

    @app.errorhandler(Exception)
    def failure(error: Exception) -> tuple[Json, int]:
        if isinstance(error, HTTPException):
            return {"error": error.description}, error.code or 500
        if isinstance(error, ValidationError):
            return {"error": error.errors()[0]["msg"]}, 400
        if not isinstance(error, UserError | ServiceError | OSError):
            logging.getLogger(__name__).exception("a request failed")
        return {"error": redact(str(error))}, 400 if isinstance(error, UserError) else 500

    @app.after_request
    def protect(response: Response) -> Response:
        response.headers.update(HEADERS)
        return response

    return app


@contextmanager
def listening(run: ReviewedRun, port: int) -> Iterator[tuple[BaseWSGIServer, str]]:
    """A server that is yet to `serve_forever`, and the page's address. Port 0 stands for any free one."""
    token = secrets.token_urlsafe(24)
    logging.getLogger("werkzeug").setLevel(logging.ERROR)  # its line for each request holds the token
    try:
        listener = socket.create_server((HOST, port))
    except (OSError, OverflowError) as error:
        raise UserError(f"port {port} cannot be used ({error}); choose another with --port") from None
    app = build_app(run, token)
    with listener, make_server(HOST, port, app, threaded=True, fd=listener.fileno()) as server, run.preparing():
        yield server, f"http://{HOST}:{listener.getsockname()[1]}/{token}/"
