"""`--map`: the user's own rules for names."""

import re
from collections.abc import Iterable

from tapreport.analyze.result.errors import InputError
from tapreport.analyze.weights.files import Location
from tapreport.analyze.weights.text import read_object


class Renames:
    def __init__(self, options: Iterable[str]) -> None:
        self._rules = [_compile(old, new) for option in options for old, new in _rules(option)]

    def __call__(self, name: str) -> str:
        """The first rule that matches decides."""
        for pattern, new in self._rules:
            renamed, matches = pattern.subn(new, name, count=1)
            if matches:
                return renamed
        return name


def _rules(option: str) -> list[tuple[str, str]]:
    old, equals, new = option.rpartition("=")
    if equals:
        return [(old, new)]
    if (file := Location.of(option).file()) is None:
        raise InputError(f"--map {option} is neither OLD=NEW nor a JSON file of such pairs")
    rules = read_object(file)
    if not all(isinstance(new, str) for new in rules.values()):
        raise InputError(f'{option} must map names to names, as in {{"old": "new"}}')
    return list(rules.items())


def _compile(old: str, new: str) -> tuple[re.Pattern[str], str]:
    try:
        pattern = re.compile(old)
        pattern.sub(new, "")
    except (re.error, IndexError, OverflowError, RecursionError) as error:
        raise InputError(f"--map {old}={new} is not a regular expression and its replacement: {error}") from None
    return pattern, new
