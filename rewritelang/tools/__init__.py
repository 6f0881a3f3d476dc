"""The rule author's tools. Each returns plain data with `to_json()`, and `str()` for a terminal."""
