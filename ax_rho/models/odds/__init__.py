"""Rates on the log odds: a logistic fit, and its translation to the rate's own scale."""
