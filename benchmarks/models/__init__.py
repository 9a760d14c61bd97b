"""How good and how fast the outcome models are."""
