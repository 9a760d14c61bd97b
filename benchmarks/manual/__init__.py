"""The manual's printed outputs and plots."""
