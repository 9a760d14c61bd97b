"""REAL-Bandit and its rivals."""
