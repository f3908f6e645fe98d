"""Every link leads somewhere when the docs are read as plain Markdown. MkDocs checks the site."""

import re

import pytest

from tests.docs.pages import DOCS, PAGES, name_of


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    titles = re.findall(r"^#+ (.*)$", prose, re.M)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    """Return the file and the anchor of each relative link."""
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose)
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links(page):
    broken = [
        f"{name_of(target)}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken


def test_the_manuals_first_page_links_to_every_other():
    first = DOCS / "README.md"
    assert set(DOCS.rglob("*.md")) - {target for target, _ in links(first)} == {first}
