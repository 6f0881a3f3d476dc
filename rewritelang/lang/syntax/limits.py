"""How large a rule file may be. Each limit is far above what a person writes."""

MAX_CHARACTERS = 500_000
# Keeps every recursive walk of a tree well within Python's stack. `a + b + c` is three deep.
MAX_DEPTH = 100
MAX_LINE_TOKENS = 20_000
MAX_DIGITS = 100
MAX_ERRORS = 200

TOO_DEEP = f"this expression is nested more than {MAX_DEPTH} deep; name its parts with 'let'"
