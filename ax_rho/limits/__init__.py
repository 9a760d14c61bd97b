"""Budgets, shares and guardrails; the projection onto them; and the draw."""
