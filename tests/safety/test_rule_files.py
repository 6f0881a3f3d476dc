"""Rule files as people save them, and as they shouldn't."""

import pytest

import rewritelang
from rewritelang.errors import RuleError
from tests.verify.helpers import simple

RULE = "rule twice(x):\n    -(-x) -> x\n"


def test_a_file_from_another_editor(tmp_path):
    path = tmp_path / "my rules" / "Twice Negated.RW"
    path.parent.mkdir()
    path.write_bytes("# größer\r\nrule twice(x):\r\n\t-(-x) → x".encode("utf-8-sig"))
    assert rewritelang.load(path.parent).apply(simple()).counts == {"twice": 1}


@pytest.mark.parametrize("imported", ["../outside.rw", "link.rw", "{}", "std/{}"])
def test_an_import_reads_nothing_outside_the_folder(tmp_path, imported):
    outside, folder = tmp_path / "outside.rw", tmp_path / "rules"
    outside.write_text("pattern p(x) = relu(x)\nmarker")
    folder.mkdir()
    (folder / "link.rw").symlink_to(outside)
    (folder / "main.rw").write_text(f'from "{imported.format(outside)}" import p\n{RULE}')
    with pytest.raises(RuleError, match="stays within") as caught:
        rewritelang.load(folder / "main.rw")
    assert "marker" not in str(caught.value)


def test_a_missing_operand_in_a_rule_that_may_regroup():
    with pytest.raises(RuleError, match="needs"):
        rewritelang.parse("rule r(x: float):\n    add(x) -> x\n    assume rounding")
