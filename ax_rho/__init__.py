"""Batched adaptive experiments over people with features, as Ax generation strategies."""
