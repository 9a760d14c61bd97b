"""What to roll out: the best arm, mix or policy within the constraints."""
