"""Tests rules by fuzzing, and rewritten models by running them."""
