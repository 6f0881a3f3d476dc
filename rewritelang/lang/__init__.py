"""The rule language: from the text of `.rw` files to checked rules."""
