import ast

import pytest
from hypothesis import given, settings

from rewritelang.errors import InputError
from rewritelang.lang.syntax import tree
from rewritelang.lang.syntax.parser import parse_pattern
from rewritelang.lang.syntax.text import make_source, read_source
from tests.syntax.helpers import EVERYTHING, clauses, expression, parsed, randoms, shape


def test_items_and_clauses():
    file = parsed(EVERYTHING)
    phase, imported, squared, cubed, rule, *_ = file.items
    assert file.optional
    assert phase.name.id == "fuse"
    assert (imported.path, imported.names[1].id) == ("../patterns.rw", "half")
    assert [option.span.text for option in squared.body.options] == ["x * x", "x ** 2"]
    assert len(cubed.body.options) == 2
    description, phase, priority, let, rewrite, where, assume, allow, example, reject = rule.clauses
    assert [name.id for name in allow.permissions] == ["growth"]
    assert description.text == "One-line description."
    assert (phase.name.id, priority.value, let.name.id) == ("lower", -5, "s")
    assert [type(root) for root in rewrite.patterns] == [tree.Named, tree.Binary]
    assert [type(root) for root in rewrite.replacements] == [tree.Subscript, tree.Comprehension]
    assert where.condition.operator == "or"
    assert [level.span.text for level in assume.levels] == ["rounding", "finite", "close(1e-3)"]
    assert (example.fires, len(example.declarations), reject.fires) == (True, 6, False)
    assert rule.span.text.endswith("[1, 2]], a: f32[2, 3]")


def test_declarations():
    x, a, b, s, w, v, c, _ = parsed(EVERYTHING).items[4].header
    assert (x.annotation, x.value) == (None, None)
    assert [type(size) for size in a.annotation.shape] == [tree.Starred, tree.Name, tree.Name]
    assert type(b.annotation.shape[0]) is tree.Dots
    assert s.annotation.shape == ()
    assert w.annotation[1:] == (True, None, None, False)
    assert (v.annotation.const, v.annotation.name.id) == (True, "float")
    assert c.value.value == 0


@pytest.mark.parametrize(
    ("text", "value", "approximate"),
    [
        ("-1", -1, False),
        ("-0.0", -0.0, False),
        ("1_000", 1000, False),
        ("0x1e", 30, False),
        ("1e3", 1000.0, False),
        ("~.5", 0.5, True),
        ("~-1.5", -1.5, True),
        ("-~1.5", -1.5, True),
        ("None", None, False),
        (r"'é\'\\#'", "é'\\#", False),
    ],
)
def test_literals(text, value, approximate):
    assert shape(expression(text)) == ("Literal", repr(value), repr(approximate))


@pytest.mark.parametrize(
    ("text", "same"),
    [
        ("-2 ** 2", "-((2) ** 2)"),
        ("x ** -2 * y", "(x ** (-2)) * y"),
        ("x -1", "x - (1)"),
        ("--1", "-(-1)"),
        ("all(a for (a, b) in c)", "all([a for a, b in c])"),
        ("f(x, k=1,)", "f(x, k=1)"),
        ("x[1::]", "x[1:]"),
    ],
)
def test_spellings_of_one_tree(text, same):
    assert shape(expression(text)) == shape(expression(same))


def _python_text(node):
    match node:
        case tree.Name():
            return node.id
        case tree.Unary():
            return f"({node.operator} {_python_text(node.operand)})"
        case tree.Binary():
            return f"({_python_text(node.left)} {node.operator} {_python_text(node.right)})"
        case tree.Alternatives():
            return f"({' | '.join(map(_python_text, node.options))})"
    links = zip(("", *node.operators), map(_python_text, node.operands))
    return f"({' '.join(' '.join(link) for link in links)})"


@settings(max_examples=200, derandomize=True, deadline=None)
@given(randoms)
def test_precedence_is_pythons(random):
    arithmetic = ["+", "-", "*", "/", "//", "%", "@", "**", "&", "|", "<", "not in", "is not"]
    # Python's tree doesn't nest a repeated `and` or `or`, so each appears once.
    operators = [*random.choices(arithmetic, k=5), "and not", "or"]
    random.shuffle(operators)
    text = "".join(f"{random.choice(['', '-'])}x {operator} " for operator in operators) + "y"
    assert ast.dump(ast.parse(_python_text(expression(text)))) == ast.dump(ast.parse(text))


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("where(c, a, b) -> a", tree.Rewrite),
        ("where(c, a, b)\n        -> a", tree.Rewrite),
        ("x, where(c, a, b) -> a, b", tree.Rewrite),
        ("where (a or b) and c", tree.Where),
        ("where a\n        and b", tree.Where),
        ("where f(\na,\n)", tree.Where),
        ("example + let -> rule.from.if(const, is=1, phase=import)", tree.Rewrite),
        ("let let = where(a, b, c)", tree.Let),
    ],
)
def test_soft_keywords_and_continuation_lines(text, kind):
    assert [type(clause) for clause in clauses(text)] == [kind]


@pytest.mark.parametrize("text", ["each(x)", "each -x", "each[0]", "each (x + y) * z"])
def test_each_is_a_keyword_unless_the_file_has_that_name(text):
    rule = f"rule r(x):\n    {text} -> x\n"
    assert type(parsed(rule).items[0].clauses[0].patterns[0]) is tree.Each
    for own in ("pattern each(x) = x", "rule s(each):", 'from "a.rw" import each'):
        assert type(parsed(rule + own).items[0].clauses[0].patterns[0]) is not tree.Each


def test_a_variable_may_be_called_each():
    (where,) = clauses("where [each for each in f(each, each + 1) if each] == [x[1:each], each]")
    assert "Each" not in str(shape(where))


def test_spans_hold_balanced_brackets():
    product = expression("(a + b) * f(c)")
    assert (product.span.text, product.left.span.text) == ("(a + b) * f(c)", "(a + b)")


def test_bare_patterns():
    roots, guard = parse_pattern(
        make_source("pattern", "where(c, a, b), y := -x\nwhere x.rank > 1")
    )
    assert [root.span.text for root in roots] == ["where(c, a, b)", "y := -x"]
    assert guard.span.text == "x.rank > 1"
    assert parse_pattern(make_source("pattern", " x @ y "))[1] is None


@pytest.mark.parametrize("text", ["", "# nothing", "f(x", "x -> y", "x where"])
def test_bad_bare_patterns(text):
    with pytest.raises(InputError, match=r"^pattern:1:\d+: "):
        parse_pattern(make_source("pattern", text))


def test_files_from_other_editors(tmp_path):
    path = tmp_path / "windows.rw"
    path.write_bytes("\ufeffrule r(x):  # größer\r\n\tx → x".encode())
    plain = parsed("rule r(x):\n    x -> x\n").items
    assert shape(parsed(read_source(path).text).items) == shape(plain)
    assert make_source("text", path.read_bytes().decode()).text == read_source(path).text


def test_unreadable_files(tmp_path):
    (tmp_path / "latin.rw").write_bytes("# größer".encode("latin-1"))
    with pytest.raises(InputError, match="latin.rw: it is not UTF-8"):
        read_source(tmp_path / "latin.rw")
    with pytest.raises(InputError, match="missing.rw: No such file"):
        read_source(tmp_path / "missing.rw")
