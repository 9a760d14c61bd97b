"""Ax's SQL schema, written in one transaction a change and guarded by a revision.

Ax's encoder and decoder do the translation, so Ax's own loaders read what is written here. Ax's
save functions are not used: they commit several times a change, rewrite every trial, and send
all clients of a process to the first database it opened.
"""

from ax_rho.ax_bridge.storage.sql.database import Database
from ax_rho.ax_bridge.storage.sql.load import load
from ax_rho.ax_bridge.storage.sql.save import Stored, save

__all__ = ["Database", "Stored", "load", "save"]
