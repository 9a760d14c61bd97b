"""The mathematics, in torch. Imports neither pandas nor Ax."""
