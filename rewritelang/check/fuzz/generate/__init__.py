"""Builds left sides: from a pattern, a header and some choices to a typed graph."""
