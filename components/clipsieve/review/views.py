"""What the page is told of a run, of its pairs and of the map, as JSON."""

import math
from typing import Any, get_args

import numpy as np
import pyarrow.compute as pc

from clipsieve.features.stored import Features
from clipsieve.report.cards import short_origin, shortened
from clipsieve.report.terms import REASONS, reason_named, score_meaning
from clipsieve.review.attention import Flag
from clipsieve.review.edits import Editor, Record, essence, is_readable, may_keep, pool_caption
from clipsieve.review.run import ReviewedRun
from clipsieve.review.search import Decided, Found

Json = dict[str, Any]

CARDS_PER_PAGE, MOST_DOTS, MOST_RINGS = 96, 5000, 300
FATES = {"selected": "In the subset", "left_out": "Left out", "rejected": "Rejected", "skipped": "Not embedded"}
FLAGS = {
    Flag.NONE: ("", ""),
    Flag.DOUBTED_PICK: ("Check caption", "Its caption fits its image less well than those of most picks."),
    Flag.USEFUL_REJECT: ("Worth mending", "Its image is close to the target, so a right caption would make it useful."),
}
CLOSENESS = "Its closeness to the target is {:.2f}, where 1 is a target pair's neighbour and 0 the edge of reach."


def overview(run: ReviewedRun) -> Json:
    table = run.table
    names, firsts = np.unique(table.reasons, return_index=True)
    fate_of = {table.reason_names[name]: pair["fate"] for name, pair in zip(names, table.records(firsts), strict=True)}
    reasons = [name for name in dict.fromkeys([*REASONS, *sorted(fate_of)]) if name in fate_of]
    fates = [
        {"label": label, "reasons": [_reason(name) for name in reasons if fate_of[name] == fate]}
        for fate, label in FATES.items()
    ]
    orders = [("Most worth a look first", None, False), ("First picks first", "rank", False)]
    orders += [
        (f"{end} {name} first", name, end == "Highest") for name in table.scores for end in ("Lowest", "Highest")
    ]
    measures, picked = ["rank", *table.scores], pc.count(table.pairs["rank"]).as_py()
    return {
        "subject": f"{picked:,} of {len(run.pool):,} pairs, by {run.selector} · {run.pool_path}",
        "notice": run.notice,
        "file": str(run.editor.file),
        "has_pictures": run.pool.has_images,
        "fates": [fate for fate in fates if fate["reasons"]],
        "scores": measures,
        "columns": [name for name in table.filterable if name not in measures],
        "orders": [{"label": label, "query": {"order": name, "descending": down}} for label, name, down in orders],
    }


def state(run: ReviewedRun) -> Json:
    saved = run.saved()
    counts = {kind: int(np.count_nonzero(saved.of_kind(kind))) for kind in get_args(Decided)}
    return {"stamp": saved.stamp, "counts": counts, "ready": bool(run.ready_space), "progress": run.progress}


def cards(run: ReviewedRun, found: Found, start: int) -> list[Json]:
    rows, decisions = found.rows[start : start + CARDS_PER_PAGE].tolist(), run.saved().by_uid
    columns = list(dict.fromkeys([*Editor.COLUMNS, "origin", "rank", found.order or "rank"]))

    def measure(place: int, pair: Record) -> str:
        if found.cosines is not None:
            return f"{found.cosines[start + place]:.3f}"
        if found.order not in (None, "rank"):
            return _text(pair[str(found.order)])
        return "" if pair["rank"] is None else f"rank {pair['rank']:,}"

    return [
        {
            "row": row,
            "uid": pair["uid"],
            "caption": pool_caption(pair),
            "origin": short_origin(pair["origin"] or "", run.pool_path),
            "picture": _picture(run.pool, "pool", row),
            "reason": _reason(pair["reason"]),
            "flag": FLAGS[run.table.flags[row]][0],
            "measure": measure(place, pair),
            "readable": is_readable(pair),
            "may_keep": may_keep(pair),
            "decision": essence(decisions.get(pair["uid"])),
        }
        for place, (row, pair) in enumerate(zip(rows, run.table.records(rows, columns), strict=True))
    ]


def explanation(run: ReviewedRun, row: int) -> Json:
    """Why a pair met its fate, the pairs that had a part in that, and all else that is known of it."""
    table, (pair,) = run.table, run.table.records([row])
    why = [reason_named(pair["reason"]).why]
    if pair["reason"] == "picked":
        why = [f"The selector, {run.selector}, picked it at rank {pair['rank']:,}."]
    if pair["detail"]:
        why.append(f"The test set is {pair['detail']}.")
    if run.selector == "coverage" and _is_number(pair["score"]):
        why.append(CLOSENESS.format(pair["score"]))
    if copies := pc.sum(pc.equal(table.pairs["twin"], pair["uid"])).as_py():
        why.append(f"It stands for {copies:,} near-duplicate{'s' * (copies > 1)}.")
    why.append(FLAGS[table.flags[row]][1])

    related = [_twin(run, pair["twin"])] if pair["twin"] else []
    if run.domain is not None and is_readable(pair):
        related.append(_nearest_target(run, run.domain, row, pair["nearest_target"]))
    scores = [
        {"name": name, "meaning": score_meaning(name), "value": value, "above": np.mean(table.spread(name) < value)}
        for name in table.scores
        if _is_number(value := pair[name])
    ]
    record = [(name, _text(pair[name])) for name in ("origin", "uid", *table.pool_columns)]
    return {
        "why": " ".join(why).strip(),
        "related": related,
        "scores": scores,
        "record": [(name, text) for name, text in record if text],
        "point": space.points[row].tolist() if (space := run.ready_space) and is_readable(pair) else None,
    }


def map_layers(run: ReviewedRun, found: Found) -> Json:
    space, table = run.space(), run.table
    rows = _thinned(found.rows[found.rows < len(run.pool)])
    series = np.array([reason_named(name).series for name in table.reason_names])[table.reasons[rows]]
    # The commonest lie lowest, and the subset on top.
    names = sorted(set(series), key=lambda name: (name == "subset", -np.count_nonzero(series == name)))
    return {
        "pool": _listed(_thinned(space.points)),
        "target": [] if run.domain is None else _listed(space.points_of(run.domain_sample[1][:MOST_RINGS])),
        "matches": [{"series": name, "points": _listed(space.points[rows[series == name]])} for name in names],
    }


def _twin(run: ReviewedRun, uid: str) -> Json:
    row = pc.index(run.table.pairs["uid"], uid).as_py()
    (twin,) = run.table.records([row])
    about = f"{reason_named(twin['reason']).label} · {short_origin(twin['origin'], run.pool_path)}"
    return {"title": "Its twin", "picture": _picture(run.pool, "pool", row), "caption": twin["caption"], "about": about}


def _nearest_target(run: ReviewedRun, domain: Features, row: int, uid: str | None) -> Json:
    """The one that the selector went by, or else the one with the nearest image."""
    image = run.embed_row(row)
    if uid is None or (nearest := pc.index(domain.uids, uid).as_py()) < 0:
        rows, images = run.domain_sample
        nearest = int(rows[(images @ image).argmax()])
    cosine = domain.heads.embed_image(domain.take(np.array([nearest]))[0])[0] @ image
    return {
        "title": "The nearest target pair" if domain.role == "target" else "The nearest example of a name",
        "picture": _picture(domain, "target", nearest),
        "caption": domain.column("caption", np.array([nearest]))[0],
        "about": f"The images' cosine is {cosine:.2f}",
    }


def _reason(name: str) -> Json:
    reason = reason_named(name)
    return {"name": name, "label": reason.label, "series": reason.series}


def _picture(features: Features, side: str, row: int) -> str | None:
    return f"pictures/{side}/{row}" if features.has_images and row < len(features) else None


def _is_number(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


def _text(value: object) -> str:
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else shortened(str(value))


def _thinned(values: np.ndarray) -> np.ndarray:
    return values[:: len(values) // MOST_DOTS + 1]


def _listed(points: np.ndarray) -> list[list[float]]:
    return list(points.astype(float).round(4).tolist())
