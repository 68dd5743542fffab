"""Recognizes the errors that mean the machine has run out of something. They need a message, not a traceback."""

import errno

_NARROW = "or ask for less with --steps or --req"
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_SQLITE_NO_SPACE = ("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN")
_TORCH_NO_MEMORY = ("can't allocate memory", "out of memory")


def shortage(error: Exception) -> str | None:
    """The files that a user names have messages of their own, so a write that fails here is to a temporary one."""
    number, text = getattr(error, "errno", None), str(error).partition("\n")[0]
    in_torch = isinstance(error, RuntimeError) and any(words in text for words in _TORCH_NO_MEMORY)
    if isinstance(error, MemoryError) or number == errno.ENOMEM or in_torch:
        return f"out of memory{f' ({text})' if text else ''}: free some, {_NARROW}"
    in_sqlite = getattr(error, "sqlite_errorname", "").startswith(_SQLITE_NO_SPACE)
    if in_sqlite or number in _NO_SPACE or "No usable temporary directory" in text:
        return f"cannot write temporary files ({text}): set TMPDIR to a folder with more room, {_NARROW}"
    return None
