"""The steps of a run: plan, assign, attach outcomes, recommend."""
