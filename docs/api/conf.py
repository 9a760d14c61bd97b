"""Sphinx settings for the API reference, which `make docs` builds from the docstrings."""

project = "ax-rho"
extensions = ["sphinx.ext.autodoc", "sphinx.ext.napoleon"]
default_role = "literal"
autodoc_default_options = {"members": True, "member-order": "bysource"}
autodoc_inherit_docstrings = False
autodoc_typehints = "none"
napoleon_use_ivar = True


def skip_axs_own(app, what, name, member, skip, options):
    """Ax documents the verbs that `BatchClient` only wraps."""
    return skip or (getattr(member, "__module__", None) or "").startswith("ax.")


def setup(app):
    app.connect("autodoc-skip-member", skip_axs_own)
