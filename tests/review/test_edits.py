from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import clipsieve
from clipsieve.readers.decisions import Decision, read_decisions

MARKUP = '=1+1, "<script>alert(1)</script>"\nsecond line'


@pytest.fixture
def saved(images):
    return lambda: read_decisions(images["select.decisions"])


def test_each_action_is_in_the_file_at_once_and_undo_retraces_them(tab, saved):
    card = tab.find()[0]
    states, edits = [], []
    for kind, text, expected in (
        ("caption", MARKUP, Decision("caption", MARKUP, "Ada")),
        ("keep", "", Decision("keep", MARKUP, "Ada")),
        ("note", "seen twice", Decision("keep", MARKUP, "Ada", "seen twice")),
        ("drop", "", Decision("drop", MARKUP, "Ada", "seen twice")),
        ("caption", card["caption"], Decision("drop", "", "Ada", "seen twice")),
        ("clear", "", None),
    ):
        states.append(saved())
        edits.append(tab.decide([card], kind, text=text)["edit"])
        assert saved().get(card["uid"]) == expected
    for edit, state in reversed(list(zip(edits, states, strict=True))):
        tab("undo", edit=edit)
        assert saved() == state


def test_two_tabs_at_once_lose_nothing(open_tab, images, saved):
    tabs = [open_tab(images, "Ada"), open_tab(images, "Bo")]
    cards = tabs[0].find(reasons=["budget"])[:40]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda place: tabs[place % 2].decide([cards[place]], "drop"), range(40)))
    assert [saved()[card["uid"]].reviewer for card in cards] == ["Ada", "Bo"] * 20
    assert tabs[1]("state")["counts"]["drop"] == 40


def test_undo_and_editing_spare_a_newer_decision_of_another_tab(open_tab, images, saved):
    first, second = open_tab(images, "Ada"), open_tab(images, "Bo")
    one, other = first.find()[:2]
    edit = first.decide([one, other], "drop")["edit"]
    second.decide([one], "caption", text="by Bo", replaces=one["caption"])
    assert "by Bo" in first.decide([one], "caption", 400, text="by Ada", replaces=one["caption"])["error"]
    assert "1 with a newer decision" in first("undo", edit=edit)["passed_over"]
    assert saved() == {one["uid"]: Decision("drop", "by Bo", "Bo")}


def test_test_data_and_unreadable_pairs_cannot_be_kept(tab, saved):
    outcome = tab.decide(tab.find(), "keep")
    assert outcome["changed"] == len(saved()) == 121 and "Passed over 2" in outcome["passed_over"]
    assert not {"leak", "broken"} & set(saved())


def test_an_empty_caption_is_refused(tab, saved):
    tab.decide(tab.find()[:1], "caption", 400, text=" \n")
    assert not saved()


def test_edits_by_hand_show_up_and_a_broken_file_is_left_alone(tab, images):
    first, second = tab.find()[:2]
    (file := Path(images["select.decisions"])).write_text(f"uid,action,ward\n{first['uid']},keep,7\n")
    tab("undo", edit=tab.decide([first, second], "drop")["edit"])
    assert [card["uid"] for card in tab.find(decided=["keep"])] == [first["uid"]]
    assert read_decisions(file) == {first["uid"]: Decision("keep", others={"ward": "7"})}
    file.write_text(broken := f"uid,action\n{first['uid']},perhaps\n")
    assert "row 1" in tab.decide([second], "drop", 400)["error"]
    assert file.read_text() == broken


def test_the_next_review_shows_the_subset_after_the_decisions(open_tab, images, tab):
    picks, (duplicate,) = tab.find(reasons=["picked"], order="rank"), tab.find(reasons=["duplicate"])
    dropped = [card for card in picks if card["caption"] != duplicate["caption"]][:3]
    tab.decide(dropped, "drop")
    tab.decide([duplicate], "keep")
    tab.decide(picks[-1:], "caption", text="a mended caption")
    assert [card["uid"] for card in tab.find(words="MENDED")] == [picks[-1]["uid"]]

    later = open_tab(images)
    counts = later("find", query={})["counts"]
    assert [counts[name] for name in ("replacement", "kept_by_decision", "dropped_by_decision")] == [3, 1, 3]
    (mended,) = later.find(decided=["caption"])
    assert (mended["caption"], mended["decision"]["caption"]) == (picks[-1]["caption"], "a mended caption")
    assert all(card["decision"] for card in later.find()[-5:])
    assert clipsieve.run(images, until="select")["select"].cached
