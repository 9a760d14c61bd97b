"""Results of an experiment: effects, policy value, whether to stop, cards and the report."""
