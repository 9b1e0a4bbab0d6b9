"""The generated reference is current, and the links and flags in the Markdown pages exist."""

import re
from pathlib import Path

import pytest

from psyolo.cli.main import list_flags
from tools.generate_reference import REFERENCE_PATH, generate_reference

ROOT = Path(__file__).parents[1]
PAGE_PATTERNS = ("README.md", "CHANGELOG.md", "docs/*.md", "data/README.md", "src/psyolo/pretrained/*.md")
PAGE_NAMES = sorted(path.relative_to(ROOT).as_posix() for glob in PAGE_PATTERNS for path in ROOT.glob(glob))


def read_prose(path):
    """Return the Markdown at `path` without its fenced code blocks."""
    return re.sub(r"^```.*?^```", "", path.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def list_anchors(path):
    """Return the anchors that GitHub derives from the headings at `path`."""
    headings = re.findall(r"^#+ (.+)", read_prose(path), flags=re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


def find_broken_links(path):
    """Return the relative links at `path` whose file or anchor does not exist."""
    broken_links = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", read_prose(path)):
        relative_path, _, anchor = link.partition("#")
        target_path = path.parent / (relative_path or path.name)
        if not target_path.exists() or (anchor and anchor not in list_anchors(target_path)):
            broken_links.append(link)
    return broken_links


def test_reference_matches_code():
    assert REFERENCE_PATH.read_text(encoding="utf-8") == generate_reference(), "Run `make docs`."


def test_link_check_reports_missing_file_and_anchor(tmp_path):
    path = tmp_path / "page.md"
    path.write_text("# A `b`, c\n[1](#a-b-c) [2](absent.md) [3](page.md#comment)\n```sh\n# comment\n```\n")
    assert find_broken_links(path) == ["absent.md", "page.md#comment"]


@pytest.mark.parametrize("page_name", PAGE_NAMES)
def test_page_has_no_broken_links(page_name):
    assert find_broken_links(ROOT / page_name) == []


def test_example_commands_use_existing_flags():
    text = "\n".join((ROOT / name).read_text(encoding="utf-8") for name in PAGE_NAMES).replace("\\\n", " ")
    examples = re.findall(r"^psyolo (\w+) ([^#\n]*)", text, flags=re.MULTILINE)
    known_flags = {command: set(list_flags(command)) for command in dict(examples)}
    assert {"train", "eval", "predict"} <= set(known_flags)
    for command, arguments in examples:
        assert set(re.findall(r"--[\w.-]+", arguments)) <= known_flags[command], f"{command} {arguments}"
