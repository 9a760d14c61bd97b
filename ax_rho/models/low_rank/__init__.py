"""REAL-Bandit (Hamidi, Bayati and Gupta): a low-rank matrix of arms by features."""
