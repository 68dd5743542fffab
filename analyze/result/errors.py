"""The one error that a user is meant to see."""

from pathlib import Path

BAD_INPUT = 2  # the exit code

# What decoding raises when a record is not what its format says.
WRONG_SHAPE = (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError)


class InputError(Exception):
    """Bad usage or unreadable input: exit code 2. The message names the cause."""

    def __init__(self, message: str, redacted: str | None = None) -> None:
        """`redacted` is the message for `--redact`: it holds nothing from the tap or the command line."""
        super().__init__(message)
        self.redacted = redacted


class VanishedError(InputError):
    """A file that was in the folder a moment ago is gone."""


class HiddenHeaderError(InputError):
    """A file holds a run that a quick search for headers did not find."""


def refuse_newer_format(path: Path, version: object) -> None:
    from tapreport.tap.format.records import FORMAT  # it brings numpy, which `--help` and completion do without

    if isinstance(version, int) and version > FORMAT:
        raise InputError(f"{path} is in format {version}, and this tapreport reads {FORMAT}: upgrade it")


def wrong_shape(where: str, error: Exception) -> InputError:
    cause = f"it has no {error}" if isinstance(error, KeyError) else error
    return InputError(f"{where}: the record has the wrong shape: {cause}")
