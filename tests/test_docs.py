"""Runs the manual's Python examples on small synthetic data sets, and checks its links."""

import re
import shutil
from pathlib import Path

import pytest

from tests import tiny

ROOT = Path(__file__).parents[1]
PAGE_PATTERNS = "README.md", "CHANGELOG.md", "docs/*.md", "zoo/*.md", "export/*.md", "benchmarks/*.md"
PAGES = [page for pattern in PAGE_PATTERNS for page in sorted(ROOT.glob(pattern))]


def read_examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def get_page_id(page):
    return page.relative_to(ROOT).as_posix()


@pytest.fixture
def example_directory(tmp_path, monkeypatch):
    """The working directory, with synthetic data sets under the names that the examples use."""
    monkeypatch.chdir(tmp_path)
    for seed, split in enumerate(["train", "val"]):
        tiny.write_street(tmp_path / "london" / split, 4, seed)
        tiny.write_people(tmp_path / "faces" / split, 3, seed, 2)
    for traversal, split in [("day", "train"), ("night", "val")]:
        (directory := tmp_path / "gardens_point" / traversal).mkdir(parents=True)
        for frame, image in enumerate(sorted((tmp_path / "london" / split).rglob("*.png")) * 5):
            shutil.copy(image, directory / f"Image{frame:03}.png")


@pytest.mark.parametrize("page", [page for page in PAGES if read_examples(page)], ids=get_page_id)
def test_examples_print_their_documented_output(page, example_directory, capsys):
    """A comment after a `print` call is a line of its output."""
    code = "\n".join(read_examples(page))
    exec(code.replace("dim=1024", "dim=8"), {})  # A dozen images support no larger whitening.
    expected_lines = re.findall(r"^ *print\(.*\)  # (.*)", code, re.MULTILINE)
    assert expected_lines, "No example on this page shows its output."
    assert set(expected_lines) <= set(capsys.readouterr().out.splitlines())


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_link_targets_exist(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
