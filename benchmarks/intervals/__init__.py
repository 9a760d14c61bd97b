"""Whether intervals and verdicts hold."""
