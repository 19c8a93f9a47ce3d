"""Run the Python in the README and the manual, and compare the output shown."""

import re
from pathlib import Path

import pytest
from sklearn import config_context

import skrep

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.S | re.M)
NUMBER = re.compile(r"-?\d+\.\d+")


def words_and_numbers(text):
    return NUMBER.sub("#", text).split(), [float(n) for n in NUMBER.findall(text)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if BLOCK.search(p.read_text("utf-8"))],
    ids=lambda p: p.name,
)
def test_page(page, capsys, monkeypatch, tmp_path, pyplot):
    if page.name in ("extending.md", "interventions.md", "tutorial.md"):
        pytest.importorskip("torch")
    if page.name in ("models.md", "tokens.md"):
        pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    namespace = {}
    with config_context(), skrep.config_context():
        for code, shown in BLOCK.findall(page.read_text("utf-8")):
            exec(code, namespace)
            words, numbers = words_and_numbers(capsys.readouterr().out)
            shown_words, shown_numbers = words_and_numbers(shown)
            assert words == shown_words
            assert numbers == pytest.approx(shown_numbers, abs=0.011)
