"""The error for input that ax-rho cannot use."""

from ax.exceptions.core import UserInputError


class InputError(UserInputError, ValueError):
    """A table or an option is at fault. The message names it, and nothing was changed."""
