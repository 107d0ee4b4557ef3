"""The error that commands show to the user in place of a traceback."""


class UserError(Exception):
    """A problem the user can fix. The message names the cause and the remedy."""

    exit_code = 2
