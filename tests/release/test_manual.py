"""The manual's examples run, its links lead somewhere, and it covers what the code offers."""

import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import f4gemm

from .installs import ROOT, examples

PAGES = {path.name: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
MANUAL = "\n".join(path.read_text(encoding="utf-8") for path in PAGES.values())


def parsed(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def links(page):
    inline = (child for token in parsed(page) for child in token.children or ())
    return [token.attrs["href"] for token in inline if token.type == "link_open"]


def anchors(page):
    """As GitHub derives them from the headings."""
    tokens = parsed(page)
    headings = (tokens[i + 1].content for i, t in enumerate(tokens) if t.type == "heading_open")
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [name for name, path in PAGES.items() if examples(path)])
def test_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for number, example in enumerate(examples(PAGES[page]), 1):
        exec(compile(example, f"{page}, example {number}", "exec"), names)


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_links_resolve(page):
    for link in links(page):
        if not link.startswith("https://"):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            assert target.exists(), link
            assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    listed = {Path(link).name for link in links(PAGES["README.md"])}
    assert PAGES.keys() - listed == {"README.md"}


def test_sources_and_make_targets_that_the_manual_names_exist():
    folders = "|".join(path.name for path in ROOT.iterdir() if path.is_dir())
    files = set(re.findall(rf"[` ]((?:{folders})/[\w/.]+\.(?:py|cuh?|sh))\b", MANUAL))
    assert files and {name for name in files if not (ROOT / name).exists()} == set()
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"(?:`|^)make ([a-z][\w-]+)", MANUAL, re.MULTILINE)) <= set(targets)


def test_public_names_and_variables_are_documented():
    assert [name for name in f4gemm.__all__ if not re.search(rf"\b{name}\b", MANUAL)] == []
    sources = (path for folder in (ROOT / "src/f4gemm").iterdir() for path in folder.rglob("*.py"))
    code = "\n".join(path.read_text(encoding="utf-8") for path in sources)
    variables = re.compile(r"\bF4GEMM_[A-Z_]+")
    assert set(variables.findall(code)) == set(variables.findall(MANUAL))
