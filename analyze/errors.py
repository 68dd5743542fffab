"""The one error that a user is meant to see."""


class InputError(Exception):
    """Bad usage or unreadable input: exit code 2. The message names the cause."""
