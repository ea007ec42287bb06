import csv
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import toy
from clipsieve import UserError
from clipsieve.readers.decisions import Decision, editing_decisions, read_decisions
from clipsieve.readers.pool import open_pool
from clipsieve.settings.inputs import Source

AWKWARD = ["=SUM(A1)", "@x", "-5 mm", "+1", "007", "12345678901234567", "12e45", "1-2", "3/4/21", "MARCH1", "TRUE"]
AWKWARD += ["'=x", "''007", "'tis", 'say "a", b;\tc', "two\nlines", "é中", "uid,action", "7"]


def save(path, decisions):
    with editing_decisions(path) as saved:
        saved.clear()
        saved.update(decisions)


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".parquet", ".jsonl"])
def test_awkward_text_survives_a_round_trip(suffix):
    decisions = {text: Decision("keep", text, text, text) for text in AWKWARD}
    for saved in (decisions, {}):
        save(f"decisions{suffix}", saved)
        assert read_decisions(f"decisions{suffix}") == saved


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.text("'=\"1e-,; \n\r\ta"), min_size=3, max_size=3), st.sampled_from([".csv", ".tsv"]))
def test_any_text_survives_a_round_trip(texts, suffix):
    save(f"decisions{suffix}", {"a": Decision("drop", *texts)})
    assert read_decisions(f"decisions{suffix}") == {"a": Decision("drop", *texts)}


def test_a_spreadsheet_finds_no_formula_number_or_date():
    save("decisions.csv", {text: Decision("caption", text) for text in AWKWARD[:11]} | {"7": Decision("drop", "a b")})
    with Path("decisions.csv").open() as file:
        cells = [(row["uid"], row["caption"]) for row in csv.DictReader(file)]
    assert cells == [(f"'{text}", f"'{text}") for text in AWKWARD[:11]] + [("7", "a b")]


def test_a_file_as_a_spreadsheet_saves_it():
    text = (
        "\ufeffReview of May;;\r\n\r\nUID;Action;Caption\r\na; Keep ;\r\n;;\r\nb;DROP;\r\na;caption;new\r\nc;;old\r\n"
    )
    Path("decisions.csv").write_text(text, encoding="utf-8")
    assert read_decisions("decisions.csv") == {"a": Decision("keep", "new"), "b": Decision("drop")}


def test_a_file_of_no_bytes_is_not_taken_for_no_decisions():
    Path("decisions.csv").touch()
    with pytest.raises(UserError, match="is empty"):
        read_decisions("decisions.csv")


def test_no_reviewers_sheet_is_passed_over():
    book = openpyxl.Workbook()
    for name, rows in {"ann": ["uid action note", "a keep rare"], "ben": ["uid action", "b drop"]}.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row.split())
    book.save("decisions.xlsx")
    with pytest.raises(UserError, match="unlike columns"):
        read_decisions("decisions.xlsx")


def test_uids_may_be_numbers():
    book = openpyxl.Workbook()
    for row in (["uid", "action"], [1, "keep"]):
        book.active.append(row)
    book.save("decisions.xlsx")
    assert read_decisions("decisions.xlsx") == {"1": Decision("keep")}
    pq.write_table(pa.table({"uid": [1, 2], "action": ["keep", "drop"], "note": [None, "x"]}), "decisions.parquet")
    assert read_decisions("decisions.parquet") == {"1": Decision("keep"), "2": Decision("drop", note="x")}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("uid,verdict\na,keep", "no action column"),
        ("uid,action\na,maybe", "row 1 .* write keep, drop or caption"),
        ("uid,action\n,keep", "uid is empty"),
        ("uid,action\na,caption", "caption is empty"),
        ("uid,action\na,keep\na,drop", "row 2 .* both kept and dropped"),
        ("uid,action,caption\na,keep,x\na,caption,y", "two different captions"),
    ],
)
def test_a_wrong_file_is_refused_and_left_as_it_is(text, cause):
    Path("decisions.csv").write_text(text)
    with pytest.raises(UserError, match=cause):
        save("decisions.csv", {})
    assert Path("decisions.csv").read_text() == text


def test_an_edit_keeps_a_users_own_columns_and_open_rows():
    (file := Path("decisions.csv")).write_text("uid,action,ward\na,keep,north\nb,,south\nc,,east\n")
    file.chmod(0o600)
    with editing_decisions(file) as decisions:
        decisions["a"], decisions["b"] = replace(decisions["a"], action="drop"), Decision("keep")
    with file.open() as stream:
        rows = [(row["uid"], row["action"], row["ward"]) for row in csv.DictReader(stream)]
    assert rows == [("a", "drop", "north"), ("b", "keep", "south"), ("c", "", "east")]
    assert file.stat().st_mode & 0o777 == 0o600


def test_writers_at_once_lose_nothing():
    def drop(number):
        with editing_decisions("new/decisions.csv") as decisions:
            decisions[f"pair {number}"] = Decision("drop")

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(drop, range(24)))
    assert len(read_decisions("new/decisions.csv")) == 24


def test_another_user_can_open_the_lock():
    with editing_decisions("decisions.csv"):
        assert Path(".decisions.csv.lock").stat().st_mode & 0o666 == 0o666


def test_decisions_and_the_table_of_pairs_may_lie_in_the_pools_folder():
    Path("pool").mkdir()
    Path("pool/a.png").write_bytes(toy.colour_pairs(1)[0][1])
    Path("pool/pairs.csv").write_text("uid,image,caption\na.png,a.png,old\n")
    Path("pool/all pairs.csv").write_text("uid,origin,filepath,caption,fate,reason\na.png,,a.png,new,selected,\n")
    save("pool/Decisions.csv", {"a.png": Decision("caption", "new")})
    assert [pair.caption for shard in open_pool(Source(path="pool"), "pool") for pair in shard.read()] == ["old"]
