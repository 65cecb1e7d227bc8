"""The one exception that commands show without a traceback."""


class UserError(ValueError):
    """Something the user can put right. The message names the cause and the remedy."""
