"""Outcome models, and the beliefs that they give."""
