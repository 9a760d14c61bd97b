"""Users' tables: validation, encoding and storage. Imports no Ax."""
