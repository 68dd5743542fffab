"""Finds the tap files under a folder, however they were gathered from their hosts."""

import os
import re
from pathlib import Path

from tapreport.analyze.result.errors import InputError

DEEPEST_FOLDER = 4
# Copying adds a host's name in front, or a number where a name was taken. macOS leaves `._` files beside them.
_NAME = re.compile(r"(?!\.).*tap-rank.*\.jsonl(\.gz)?(\.\d+|\.~\d+~)?(\.gz)?")


def find_files(path: Path) -> list[Path]:
    if path.is_file():
        if path.suffix == ".pt":
            raise InputError(f"{path} is a dump: use `tapreport compare`")
        return [path]
    if not path.is_dir():
        raise InputError(f"{path} {'is not a folder or a regular file' if path.exists() else 'does not exist'}")
    if files := _walk(path):
        return files
    raise InputError(f"no tap-rank*.jsonl in {path}: was the server started with VLLM_TAP=1 and this VLLM_TAP_DIR?")


def _walk(top: Path) -> list[Path]:
    files: list[Path] = []
    refusals: list[OSError] = []
    for folder, subfolders, names in os.walk(top, onerror=refusals.append, followlinks=True):
        deepest = len(Path(folder).relative_to(top).parts) == DEEPEST_FOLDER
        subfolders[:] = [] if deepest else [name for name in subfolders if not name.startswith(".")]
        files += filter(Path.is_file, (Path(folder, name) for name in names if _NAME.fullmatch(name)))
    if refusals and not files:
        cause = f"{refusals[0].strerror}. A tap's folder is private to the user that ran the server"
        raise InputError(f"cannot read {refusals[0].filename}: {cause}")
    # Links can lead to one file twice. The nearest name is kept.
    return sorted({file.resolve(): file for file in sorted(files, key=lambda file: -len(file.parts))}.values())
