"""Short ways to parse, and generators of rule files."""

import re
from pathlib import Path

from hypothesis import strategies as st

from rewritelang.lang.syntax.parser import parse_file
from rewritelang.lang.syntax.text import make_source

EVERYTHING = Path(__file__).with_name("everything.rw").read_text(encoding="utf-8")


def parse(text):
    return parse_file(make_source("test.rw", text))


def parsed(text):
    file, diagnostics = parse(text)
    assert not diagnostics, "\n".join(map(str, diagnostics))
    return file


def clauses(text):
    return parsed(f"rule r():\n    {text}").items[0].clauses


def expression(text):
    return clauses(f"let v = {text}")[0].value


def shape(node):
    """A tree without its spans. Leaves are compared by repr, since `1 == 1.0 == True`."""
    if type(node) is tuple:
        return [shape(child) for child in node]
    if isinstance(node, tuple):
        return (type(node).__name__, *map(shape, node[1:]))
    return repr(node)


class Writer:
    """Writes valid rule files at random: odd spacing, spare parentheses, comments anywhere."""

    NAMES = ("x", "y", "_", "inf", "where", "const", "rule", "größe", "a_name_that_fills_the_line")
    NUMBERS = ("0", "1", "2.50", "1e-5", ".5", "1_000", "0x1F", "~ 0.5", "~ - 1.5", "- ~ 1.5")
    CONSTANTS = ("True", "None", '"#(->"', "'it\\'s'")
    INFIX = ("+", "-", "*", "/", "//", "%", "**", "@", "&", "|", "and", "or", "<", "==", "not in")

    def __init__(self, random):
        self.random = random

    def file(self):
        lines = ["optional"] * self.random.randint(0, 1)
        for _ in range(self.random.randint(0, 3)):
            lines += self.item()
        return "".join(self.between_lines() + line + self.comment(0.2) + "\n" for line in lines)

    def item(self):
        if self.random.random() < 0.4:
            forms = (
                "phase N",
                'from "a.rw" import M',
                "pattern N ( M ) = L",
                "pattern N ( ) = | E",
            )
            return [self.spaced(self.fill(self.random.choice(forms), 3))]
        header = self.fill(self.random.choice(("rule N ( ) :", "rule N ( H ) :")), 1)
        opening, _, rest = header.partition("(")
        indent = self.random.choice(("  ", "    ", "\t"))
        forms = ("R -> R", "R → R", "where E", "let N = E", "assume M", "example H", "reject")
        forms += ("priority - 3", "phase N", '"Words."')
        body = [self.fill(form, 3) for form in self.random.choices(forms, k=3)]
        header = opening + self.spaced("(" + rest.removesuffix(" :")) + ":"
        return [header, *(indent + self.spaced(clause) for clause in body)]

    def fill(self, form, depth):
        """Expands each capital letter of a form."""
        return " ".join(self.expand(word, depth) for word in form.split())

    def expand(self, word, depth):
        lists = {"M": "N", "R": "L", "H": "D", "I": "S", "Z": "z"}
        if word in lists:
            entries = " , ".join([lists[word]] * self.random.randint(1, 3))
            return self.fill(entries + self.random.choice(("", " ,")), depth)
        if word == "E" and depth > 0:
            forms = ("E O E", "E O E", "E O E", "( L )", "- P", "( not E )", "( E if P else E )")
            return self.fill(self.random.choice((*forms, "P", "P", "P")), depth - 1)
        if word == "P" and depth > 0:
            forms = (
                "N ( I )",
                "P ( L , k = L , ** N )",
                "P . if",
                "P [ E ]",
                "P [ : E : ]",
                "[ I ]",
            )
            forms += (
                "P [ E : : E ]",
                "[ L for M in P if P ]",
                "N ( L for N in P )",
                "( L )",
                "[ ]",
            )
            return self.fill(self.random.choice(forms), depth - 1)
        forms = {
            "E": self.NAMES + self.NUMBERS + self.CONSTANTS,
            "P": self.NAMES,
            "N": self.NAMES,
            "O": self.INFIX,
            "L": ("E", "E", "E", "N := E"),
            "S": ("L", "L", "* E"),
            "z": ("E", "* N", "..."),
            "D": ("N", "N = E", "N : const", "N : f32 [ ]", "N : const float [ Z ] = E"),
        }
        return self.fill(self.random.choice(forms[word]), depth) if word in forms else word

    def spaced(self, line):
        first, *words = line.split()
        return first + "".join(self.gap() + word for word in words)

    def gap(self):
        if self.random.random() < 0.93:
            return self.random.choice((" ", " ", "  "))
        return self.comment(0.5) + "\n" + self.between_lines() + " " * 9

    def between_lines(self):
        options = ("", "", "", "\n", self.comment(1).strip() + "\n", self.comment(1) + "\n")
        return "".join(self.random.choices(options, k=2))

    def comment(self, chance):
        return f" # note {self.random.randrange(10**6)}" if self.random.random() < chance else ""


def mangle(text, random):
    """A few slips of the hand: a piece dropped, doubled, swapped or replaced."""
    pieces = re.findall(r"\w+|\s+|.", text)
    strays = [*"()[]{}:,=\"'\\#~*|-.\0\t\f\r é→", "\n", "\n    ", "->", "not", "rule", "1e", "..."]
    for _ in range(random.randint(1, 4)):
        start = random.randint(0, len(pieces))
        choices = [[], [random.choice(strays)], random.sample(pieces, min(2, len(pieces)))]
        pieces[start : start + random.randint(0, 2)] = random.choice(choices)
    return "".join(pieces)


randoms = st.randoms(use_true_random=True)
rule_files = randoms.map(lambda random: Writer(random).file())
