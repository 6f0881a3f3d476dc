import pytest

from rewritelang.lang.syntax import cache, parser
from rewritelang.lang.syntax.text import make_source


@pytest.fixture(autouse=True)
def own_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(cache, "FOLDER", tmp_path)


def name_in(text):
    file, _ = cache.parse(make_source("one.rw", f"rule {text}(x):\n    -(-x) -> x"), True)
    return file.items[0].name.span.text


def test_a_file_is_parsed_once_until_it_changes(monkeypatch):
    assert [name_in("first"), name_in("other")] == ["first", "other"]
    monkeypatch.setattr(parser, "parse_file", None)
    assert name_in("other") == "other"


def test_a_tree_that_was_cut_short_is_made_anew(tmp_path):
    name_in("first")
    (stored,) = tmp_path.iterdir()
    stored.write_bytes(stored.read_bytes()[:-20])
    assert name_in("first") == "first"


def test_errors_are_reported_each_time():
    source = make_source("bad.rw", "rule (")
    assert cache.parse(source, True)[1] and cache.parse(source, True)[1]
