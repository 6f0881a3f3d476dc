"""Applies rules to a backend's graphs, and enforces what every rewrite must keep."""
