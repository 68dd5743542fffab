"""Layer families. To add one, write a module with `covers` and `points`, and list it here."""

from typing import Any, Protocol

from ..points import Points, Site
from . import attention, mla, recurrent


class Family(Protocol):
    def covers(self, module: Any) -> bool: ...

    def points(self, site: Site) -> Points: ...


FAMILIES: tuple[Family, ...] = (attention, mla, recurrent)
