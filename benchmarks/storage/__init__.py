"""Crashes, long sequences and large tables."""
