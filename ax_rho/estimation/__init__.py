"""Estimates from the logged probabilities, which do not need the model to be right."""
