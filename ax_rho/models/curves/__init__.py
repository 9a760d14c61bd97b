"""Curves and interactions: a quick test for them, and the columns that describe them."""
