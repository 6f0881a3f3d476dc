"""Rule files as text: reading, parsing and formatting."""
