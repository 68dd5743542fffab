"""The tap folder, and the names of one rank's files in it."""

import errno
import re
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import orjson

from tapreport.tap.format.codec import decode
from tapreport.tap.format.records import Header
from tapreport.tap.settings import SettingError

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
_LONGEST_HEADER = 64 << 20


def prepare_folder(path: Path) -> Path:
    """Makes the folder, private because a tap holds prompts, and proves that it can be written."""
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=path):
            return path.resolve()
    except OSError as error:
        if error.errno in DISK_FULL:  # not the user's mistake, and a restarted server must come up
            return path.resolve()
        raise SettingError(f"VLLM_TAP_DIR={str(path)!r} is not a folder that can be written: {error}") from None


def file_name(rank: int, number: int, part: str = "", hidden: bool = False) -> str:
    """`part` is for a file that belongs to segment `number`."""
    return f"{'.' * hidden}tap-rank{rank}{f'.{number:05d}' * bool(number or part)}{f'.{part}' * bool(part)}.jsonl"


def numbered_files(folder: Path, rank: int) -> Iterator[tuple[int, Path]]:
    """Those of any run, with their segments' numbers in the folder."""
    pattern = re.compile(rf"\.?tap-rank{rank}(?:\.(\d+)(?:\.\w+)?)?\.jsonl(?:\.gz)?")
    return ((int(name[1] or 0), path) for path in folder.iterdir() if (name := pattern.fullmatch(path.name)))


def files_of_run(folder: Path, run: Header) -> list[tuple[Path, Header | None]]:
    """What an earlier writer of the same run and rank has left, in order. Journal lines may have no header."""
    found: list[tuple[int, Path, Header | None]] = []
    for number, path in numbered_files(folder, run.rank):
        with suppress(OSError, ValueError), path.open("rb") as file:
            fields = orjson.loads(file.readline(_LONGEST_HEADER) or b"{}")
            found.append((number, path, decode(Header, fields) if "header" in fields else None))
    own = {number for number, _, header in found if header and header.run == run.run}
    return [(path, header) for number, path, header in sorted(found, key=lambda each: each[:2]) if number in own]
