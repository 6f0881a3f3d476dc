"""Rule files as the library had them at commit f7e04f5. They go on loading, unedited."""

import re
from pathlib import Path

import rewritelang

STORED = Path(__file__).with_name("stored")


def test_every_stored_rule_loads():
    text = "".join(path.read_text(encoding="utf-8") for path in STORED.glob("*.rw"))
    written = re.findall(r"^rule (\w+)", text, re.MULTILINE)
    assert len(written) > 10
    assert sorted(rewritelang.load(STORED).names) == sorted(written)
