"""The links, anchors, settings, commands and files that the manual names exist."""

import re
from pathlib import Path

import pytest
from pydantic import BaseModel

from clipsieve.settings import Settings

ROOT = Path(__file__).resolve().parents[1]
PACKAGE = ROOT / "components" / "clipsieve"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Dotted names that begin like a setting: a tag, a call and a file.
NOT_SETTINGS = {"model.identity", "model.predict", "report.html"}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.S)


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def dotted(section, prefix=""):
    for name, value in section:
        yield prefix + name
        if isinstance(value, BaseModel):
            yield from dotted(value, f"{prefix}{name}.")


@each_page
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        linked = page.parent / file if file else page
        assert linked.exists()
        assert not anchor or anchor in anchors(linked), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in prose(PAGES[0])] == []


@each_page
def test_named_settings_exist(page):
    sections = "|".join(Settings.model_fields)
    named = re.findall(rf"(?<![\w./-])(?:{sections})(?:\.[a-z_]+)+", page.read_text(encoding="utf-8"))
    assert {name for name in named if not name.endswith((".py", ".md"))} - NOT_SETTINGS <= set(dotted(Settings()))


@each_page
def test_named_commands_and_files_exist(page):
    text = page.read_text(encoding="utf-8")
    code = "\n".join(re.findall(r"`+([^`]+)`+", text))
    for command in re.findall(r"^clipsieve ([a-z]+)", code, re.M):
        assert (PACKAGE / "commands" / f"{command}.py").exists()
    folders = "|".join(re.escape(folder.name) for folder in PACKAGE.iterdir() if folder.is_dir())
    for file in re.findall(rf"(?<![\w./-])(?:{folders})/[\w/]+\.(?:py|toml)", text):
        assert (PACKAGE / file).exists()
    for file in re.findall(r"(?<![\w./-])(?:\.ci|components|dags|docker|e2e|helm|perf|tests)/[\w./-]*\w", text):
        assert (ROOT / file).exists()
