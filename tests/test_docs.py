"""The manual stays short, and its links lead somewhere. `scenarios/test_manual.py` runs its examples."""

import re

from tests.support.jobs import ROOT

MANUAL = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("projects/*/README.md")]


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))


def anchors(page):
    page = page / "README.md" if page.is_dir() else page
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_has_its_file_and_heading():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:)(\S+?)\)", prose(page))]
    dead = []
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            dead.append(f"{page.name}: {link}")
    assert links and not dead


def test_every_page_that_the_source_cites_exists():
    source = "\n".join(file.read_text(encoding="utf-8") for file in ROOT.glob("d2_tracking/**/*.py"))
    cited = set(re.findall(r"docs/[\w/-]+\.md", source))
    assert cited and [page for page in cited if not (ROOT / page).exists()] == []


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_the_manual_can_be_read_in_an_hour():
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in MANUAL) <= 16_000
