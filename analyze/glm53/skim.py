"""Parses a glm53 line without the hashes that differ by rank, which are half of it and which no check reads."""

from collections.abc import Callable
from functools import lru_cache
from operator import itemgetter
from typing import Any

import orjson

from tapreport.analyze.reader.foreign import Fields
from tapreport.analyze.reader.lines import parse_line

from .record import is_replicated

_TABLE = b'"cps": {'


def skim_line(line: bytes) -> Fields | None:
    """As `parse_line`, with None for those hashes. Ranks that agree on the others share one `cps`."""
    start = line.find(_TABLE) + len(_TABLE)
    end = line.find(b"}", start)
    if start < len(_TABLE) or end < 0:
        return parse_line(line)
    parts = line[start:end].split(b'"')  # nothing, then each name and what follows it
    fields = parse_line(line[:start] + line[end:])
    only_names = not parts[0] and len(parts) % 2 and min(parts[2::2], default=b"") >= b":"  # no comma follows one
    if fields and fields.get("cps") == {} and only_names:
        names = b'","'.join(parts[1::2])
        try:
            fields["cps"] = _table(names, b'"'.join(_layout(names)[1](parts)))
            return fields
        except (ValueError, TypeError, IndexError):
            pass
    return parse_line(line)


@lru_cache(16)
def _layout(names: bytes) -> tuple[Fields, Callable[[list[bytes]], Any]]:
    """An empty table, and what picks out the parts that are replicated."""
    listed = orjson.loads(b'["' + names + b'"]')
    kept = (at for i, name in enumerate(listed) if is_replicated(name) for at in (2 * i + 1, 2 * i + 2))
    return dict.fromkeys(listed), itemgetter(*kept)


@lru_cache(4)
def _table(names: bytes, replicated: bytes) -> Fields:
    return _layout(names)[0] | dict(orjson.loads(b'{"' + replicated.rstrip(b", ") + b"}"))
