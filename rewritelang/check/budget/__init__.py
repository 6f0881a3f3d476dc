"""Spends an error budget: picks the sites, and the form of each, that gain most for their error."""
