"""The links and the repository paths in the documentation lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = sorted([ROOT / "README.md", ROOT / "CONTRIBUTING.md", *(ROOT / "docs").rglob("*.md")])
FOLDERS = (".ci", "compiler", "docs", "examples", "models", "passes", "runtime", "scripts", "targets", "tests")
FENCED = re.compile(r"^ *```.*?^ *```$", re.DOTALL | re.MULTILINE)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return FENCED.sub("", page.read_text("utf-8"))


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@each_page
def test_relative_links_and_anchors_resolve(page):
    links = re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page))
    assert [link for link in links if not resolves(page, link)] == []


@each_page
def test_repository_paths_exist(page):
    """A path is a word in backticks that starts with a top folder. In code blocks, only the scripts count."""
    words = [word for span in re.findall(r"`([^`]+)`", prose(page)) for word in span.split()]
    words += [
        word for block in FENCED.findall(page.read_text("utf-8")) for word in re.findall(r"\bscripts/[\w./-]+", block)
    ]
    paths = [word.partition("::")[0] for word in words if "/" in word and word.split("/")[0] in FOLDERS]
    assert [path for path in paths if not any(ROOT.glob(re.sub(r"<\w+>", "*", path).rstrip("/")))] == []


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[[^]]+\]\(([^)#]+)\)", prose(ROOT / "README.md"), re.MULTILINE)
    assert {ROOT / path for path in listed} == set(PAGES) - {ROOT / "README.md"}
