"""The code in the docs works."""

import re
import runpy
from pathlib import Path

import pytest

import rewritelang

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    text = (ROOT / page).read_text(encoding="utf-8")
    found = re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    assert found
    return found


PAGES = ("docs/language.md", "docs/approximation.md", "README.md")


@pytest.mark.parametrize("text", [text for page in PAGES for text in blocks(page, "rw")])
def test_rules_in_the_reference_pass_their_examples_and_the_fuzzer(text):
    rules = rewritelang.parse(text)
    checked = rules.check()
    assert checked.ok, str(checked)
    rules.fuzz(examples=15, seed=0, jobs=1, remember=False).raise_on_failure()


def test_recipes(tmp_path):
    script = tmp_path / "recipes.py"
    script.write_text("\n".join(blocks("docs/recipes.md", "python")), encoding="utf-8")
    runpy.run_path(str(script), run_name="recipes")
