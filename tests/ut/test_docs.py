"""The manual is short, and it and the code name only pages, headings and files that exist."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
MANUAL = [README, *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = [*MANUAL, ROOT / "CHANGELOG.md"]
SOURCES = ("vllm_kvpool", "csrc", "deploy", "monitoring", "scripts", "benchmarks", "testkit")
# A path starts at the checkout or, in the architecture page, at the package.
BASES = (ROOT, ROOT / "vllm_kvpool")
NOT_OURS = {"build"}  # made by a run

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@each_page
def test_every_relative_link_leads_to_a_file_and_its_heading(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    assert [link for link in links if not leads_somewhere(page, link)] == []


def test_the_manual_and_the_readme_are_short():
    words = {page: len(page.read_text().split()) for page in MANUAL}
    assert words[README] < 700
    assert sum(words.values()) < 20_000


def test_the_readme_links_to_every_page():
    linked = {ROOT / path for path in re.findall(r"\]\(([^)#]+)", README.read_text())}
    assert set(PAGES) - linked == {README}


def test_every_page_that_the_code_names_exists():
    files = [path for folder in SOURCES for path in (ROOT / folder).rglob("*") if path.is_file()]
    texts = [path.read_text() for path in files if path.suffix not in (".pyc", ".so")]
    links = set(re.findall(r"docs/[\w/-]+\.md(?:#[\w-]+)?", "\n".join(texts)))
    assert links
    assert [link for link in links if not leads_somewhere(README, link)] == []


def test_the_reading_path_is_as_long_as_it_says_and_names_no_optional_feature():
    section = (ROOT / "docs/architecture.md").read_text().split("## A reading path")[1]
    stated = int(re.search(r"about ([\d,]+) lines", section)[1].replace(",", ""))
    files = re.findall(r"^\| `(.+?)`", section.split("###")[0], re.MULTILINE)
    code = "".join((ROOT / "vllm_kvpool" / file).read_text() for file in files)
    assert code.count("\n") == pytest.approx(stated, rel=0.1)
    features = (
        r"expir|pin(s|ned)?(?![a-z])|tier|older.(key|pre|fing|form)|migrat|sampling|sparse|patch"
    )
    assert [
        line for line in code.splitlines() if re.search(f"(?<![a-z])({features})", line, re.I)
    ] == []


@each_page
def test_every_project_path_exists(page):
    """A path is the project's if it starts with one of the project's folders."""
    folders = {path.name for base in BASES for path in base.glob("[a-z]*") if path.is_dir()}
    paths = re.findall(r"(?<![\w./-])(\w+)(/[\w./-]*)", page.read_text())
    ours = [(top + rest).rstrip(".") for top, rest in paths if top in folders - NOT_OURS]
    assert [path for path in ours if not any((base / path).exists() for base in BASES)] == []
