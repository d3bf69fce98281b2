"""The manual has no broken links, and slotpool accepts the commands and configs in its guides."""

import re
import shlex
from pathlib import Path

import pytest

from gateway import cli

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
GUIDES = [page for page in PAGES if page.parent.name == "guides"]


def code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Yield the file and the anchor of each link that stays within the repository."""
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = (page.parent / path).resolve() if path else page
        yield target, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_leads_somewhere(page):
    broken = [
        f"{target.name}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken


def test_the_readme_leads_to_every_page():
    assert set(PAGES) - {README} <= {target for target, _ in links(README)}


@pytest.mark.parametrize("guide", GUIDES, ids=lambda page: page.stem)
def test_a_guides_commands_parse(guide, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("models").mkdir()
    Path("models.toml").write_text("".join(code_blocks(guide, "toml")))
    Path("team.toml").write_text('[[keys]]\nname = "ci"\nkey = "secret"\n')
    commands = re.findall(
        r"^slotpool (?!--list-devices)([^>\n]*)", "".join(code_blocks(guide, "sh")), re.M
    )
    assert commands
    for command in commands:
        parsed = cli.parse(shlex.split(command, comments=True))
        assert set(parsed.ignored) <= {"--jinja", "--metrics"}
