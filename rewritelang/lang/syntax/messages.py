"""Says in plain words why a line doesn't parse."""

from rewritelang.errors import Diagnostic, suggestion
from rewritelang.lang.syntax.grammar import END, TERMINALS
from rewritelang.lang.syntax.lexer import BRACKETS, CLAUSE_KEYWORDS, ITEM_KEYWORDS, has_arrow
from rewritelang.lang.syntax.tokens import Token

_REPLACEMENTS = {"=>": "->", "&&": "and", "||": "or", "!": "not", "^": "**", "{": "[", "}": "]"}
_VALUES = {"NAME": "a name", "NUMBER": "a number", "STRING": "a string"}
_SIGNS = ("->", "import", "else", "in", ":", "=", "(", ",", ")", "]")


def explain(tokens: list[Token], index: int, accepted: set[str], start: str) -> Diagnostic:
    """`tokens[index]` is where the parser stopped, and `accepted` what it could have taken.

    The last token stands for the end of the line, and `start` is the grammar's name for the line.
    """
    found = tokens[index]
    if found.type == "INVALID":
        return Diagnostic(found.span, _invalid(found.text))
    if diagnostic := _bad_keyword(tokens, index, start) or _bad_bracket(tokens, index):
        return diagnostic
    last = next((token for token in reversed(tokens[:index]) if token.text != "-"), None)
    if last and last.text == "~":
        return Diagnostic(last.span, "'~' goes directly before a number, as in '~0.7979'")
    if found.text == "not" and TERMINALS["True"] in accepted:
        return Diagnostic(found.span, "put this 'not' and its operand in parentheses")
    message = f"expected {_expected(accepted)}, found {_described(found)}"
    return Diagnostic(found.span, message + _hint(tokens, index, accepted, start))


def _invalid(text: str) -> str:
    if text in _REPLACEMENTS:
        return f"unexpected '{text}'; did you mean '{_REPLACEMENTS[text]}'?"
    if text.startswith(('"""', "'''")):
        return "a string has one quote at each end, not three"
    if text[0] in "\"'":
        return "this string is not closed on its line"
    if text == "\\":
        return "unexpected '\\'; to continue a line, indent the next one deeper"
    return f"unexpected character {text!r}"


def _bad_keyword(tokens: list[Token], index: int, start: str) -> Diagnostic | None:
    first, word = tokens[0], tokens[0].text
    if start == "item" and index == 0:
        if word in CLAUSE_KEYWORDS or has_arrow(tokens):
            return Diagnostic(first.span, "this line must be indented under a 'rule name(...):'")
        expected = _either([f"'{keyword}'" for keyword in ITEM_KEYWORDS])
        hint = suggestion(word, ITEM_KEYWORDS)
        return Diagnostic(first.span, f"expected {expected}, found {_described(first)}{hint}")
    if start != "clause" or first.type != "NAME" or has_arrow(tokens):
        return None
    if word in ITEM_KEYWORDS:
        return Diagnostic(first.span, f"'{word}' must start at the left margin")
    is_call = tokens[1].text == "(" and tokens[1].span.start == first.span.end
    if not is_call and (hint := suggestion(word, CLAUSE_KEYWORDS)):
        return Diagnostic(first.span, f"unknown clause '{word}'{hint}")
    return None


def _bad_bracket(tokens: list[Token], index: int) -> Diagnostic | None:
    """A bracket without its partner, unless it comes after the place where parsing stopped."""
    openers: list[Token] = []
    for position, token in enumerate(tokens):
        if token.text in BRACKETS:
            openers.append(token)
        elif token.text in BRACKETS.values():
            opener = openers.pop() if openers else None
            if opener and BRACKETS[opener.text] == token.text:
                continue
            if position > index:
                return None
            if opener:
                message = f"this '{opener.text}' is closed by '{token.text}'"
                return Diagnostic(opener.span, f"{message}; expected '{BRACKETS[opener.text]}'")
            return Diagnostic(token.span, f"this '{token.text}' closes nothing")
    earlier = [opener for opener in openers if opener.span.start < tokens[index].span.start]
    if earlier:
        return Diagnostic(earlier[-1].span, f"this '{earlier[-1].text}' is never closed")
    return None


def _expected(accepted: set[str]) -> str:
    signs = [sign for sign in _SIGNS if TERMINALS[sign] in accepted]
    if TERMINALS["True"] in accepted:
        options = ["an expression"]
        signs = [sign for sign in signs if sign in BRACKETS.values()]
    elif TERMINALS["+"] in accepted:
        options = ["an operator"]
        signs = [sign for sign in signs if sign not in ("in", "(", "=")]
    elif TERMINALS["const"] in accepted:
        options = ["a type"]
    else:
        options = [words for name, words in _VALUES.items() if name in accepted]
    options += [f"'{sign}'" for sign in signs]
    return _either(options + ["the end of the line"] * (END in accepted))


def _hint(tokens: list[Token], index: int, accepted: set[str], start: str) -> str:
    found, previous = tokens[index], tokens[max(index - 1, 0)]
    if found.text == "=" and start == "clause" and index == 1 and not has_arrow(tokens):
        return f"; did you mean 'let {previous.text} = ...'?"
    if found.text == "=" and TERMINALS["=="] in accepted:
        is_rewrite = TERMINALS["->"] in accepted and not has_arrow(tokens)
        return f"; did you mean '{'->' if is_rewrite else '=='}'?"
    if found.text == "," and TERMINALS[")"] in accepted and TERMINALS["True"] not in accepted:
        return "; a list is written in square brackets"
    if found.span.line > previous.span.line and END in accepted:
        return "; a line that is indented deeper continues the one before it"
    if previous.text == ":" and accepted == {END}:
        return "; each clause goes on an indented line of its own"
    if found.type != "NAME":
        return ""
    if start != "search" and tokens[index - 2].text == ":":
        return suggestion(previous.text, ["const"])
    keywords = [word for word, name in TERMINALS.items() if name in accepted and word.isalpha()]
    return suggestion(found.text, keywords)


def _described(token: Token) -> str:
    if token.type == END:
        return "the end of the line"
    return "a string" if token.type == "STRING" else f"'{token.text}'"


def _either(options: list[str]) -> str:
    return " or ".join(filter(None, [", ".join(options[:-1]), options[-1]]))
