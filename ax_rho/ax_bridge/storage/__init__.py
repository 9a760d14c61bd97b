"""Saving and loading that leave the old state or the new one, never a mixture."""
