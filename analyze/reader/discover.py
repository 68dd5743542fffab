"""Finds the tap files under a folder, however they were gathered from their hosts."""

import os
import re
from pathlib import Path

from tapreport.analyze.result.errors import InputError

from .archive import containing_archive, members

DEEPEST_FOLDER = 4
# Copying adds a host's name in front, or a number where a name was taken. macOS leaves `._` files beside them.
_NAME = re.compile(r"(?!\.).*tap-rank.*\.jsonl(\.gz)?(\.\d+|\.~\d+~)?(\.gz)?")


def is_tap_file(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def find_files(path: Path) -> list[Path]:
    if path.suffix == ".pt" and path.is_file():
        raise InputError(f"{path} is a dump: use `tapreport compare`")
    if archive := containing_archive(path):
        if files := sorted(file for file in members(archive, is_tap_file) if file.is_relative_to(path)):
            return files
        raise InputError(f"no tap-rank*.jsonl in {path}", redacted="the archive holds no tap-rank*.jsonl")
    if path.is_file():
        return [path]
    if not path.is_dir():
        cause = "is not a folder or a regular file" if path.exists() else "does not exist"
        raise InputError(f"{path} {cause}", redacted=f"the tap's path {cause}")
    if files := walk(path):
        return files
    raise InputError(
        f"no tap-rank*.jsonl in {path}: was the server started with VLLM_TAP=1 and this VLLM_TAP_DIR?",
        "the folder holds no tap-rank*.jsonl",
    )


def walk(top: Path) -> list[Path]:
    files: list[Path] = []
    refusals: list[OSError] = []
    for folder, subfolders, names in os.walk(top, onerror=refusals.append, followlinks=True):
        deepest = len(Path(folder).relative_to(top).parts) == DEEPEST_FOLDER
        subfolders[:] = [] if deepest else [name for name in subfolders if not name.startswith(".")]
        files += filter(Path.is_file, (Path(folder, name) for name in names if is_tap_file(name)))
    refusals = [each for each in refusals if not isinstance(each, FileNotFoundError)]  # it was deleted meanwhile
    if refusals and not files:
        cause = f"{refusals[0].strerror}. A tap's folder is private to the user that ran the server"
        raise InputError(f"cannot read {refusals[0].filename}: {cause}")
    # Links can lead to one file twice. The nearest name is kept.
    return sorted({file.resolve(): file for file in sorted(files, key=lambda file: -len(file.parts))}.values())
