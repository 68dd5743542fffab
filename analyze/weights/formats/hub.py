"""Finds a model in the Hugging Face hub's cache. Nothing is downloaded."""

import os
import re
from pathlib import Path

from tapreport.analyze.result.errors import InputError
from tapreport.analyze.result.phrases import listed
from tapreport.analyze.weights.files import Location, as_text
from tapreport.analyze.weights.text import first_line

_NAME = re.compile(r"(?P<name>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>\w[\w.-]*(/\w[\w.-]*)*))?")
_PREFIX = "models--"


def cached_model(given: str) -> Location | None:
    """The snapshot of `org/name` or `org/name@revision`."""
    if not (match := _NAME.fullmatch(given)):
        return None
    repository = _cache() / (_PREFIX + match["name"].replace("/", "--"))
    return None if repository.names() is None else _snapshot(repository, match["revision"])


def cache_hint(given: str) -> str:
    """What to add to "does not exist", for a path that may be meant as a hub name."""
    if not (match := _NAME.fullmatch(given)) or "/" not in match["name"] or Path(given).parent.exists():
        return ""
    return f", here or in {_cache().shown}. If it is a model on the hub, run `hf download {match['name']}`"


def snapshot_within(place: Location, names: list[str]) -> Location | None:
    """For a model's folder in the cache, or a cache with one model."""
    if "snapshots" in names and ("blobs" in names or "refs" in names):
        return _snapshot(place, None)
    models = [name for name in names if name.startswith(_PREFIX)]
    if len(models) > 1:
        raise InputError(f"{place.shown} is a hub cache with {listed(map(as_text, models), 4)}: give the path of one")
    return _snapshot(place / models[0], None) if models else None


def _cache() -> Location:
    home = os.environ.get("HF_HOME") or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    path = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return Location.of(str(Path(os.path.expandvars(path)).expanduser()))


def _snapshot(repository: Location, revision: str | None) -> Location:
    snapshots = (repository / "snapshots").names() or []
    ref = (repository / "refs" / (revision or "main")).file()
    wanted = first_line(ref) if ref else revision or ""
    if len(found := [name for name in snapshots if name.startswith(wanted)]) == 1:
        return repository / "snapshots" / found[0]
    held = f"Its snapshots are {listed(map(as_text, snapshots), 4)}" if snapshots else "It has no snapshots"
    raise InputError(f"{repository.shown} has no snapshot for {revision or 'main'}. {held}")
