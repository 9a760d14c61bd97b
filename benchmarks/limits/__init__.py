"""What limits prevent, and what they cost."""
