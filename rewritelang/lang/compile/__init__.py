"""Turns syntax trees into checked rules: names resolved, patterns and expressions compiled."""
