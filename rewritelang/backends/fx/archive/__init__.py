"""Loads `.pt2` files without running anything that they contain."""
