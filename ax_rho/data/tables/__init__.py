"""Users' tables: validation, encoding and storage. Takes only error classes from Ax."""
