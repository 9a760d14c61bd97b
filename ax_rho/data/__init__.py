"""What an experiment holds: its settings, arms, goals, batches and observations."""
