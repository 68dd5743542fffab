"""Layer families. To add one, write a module with `covers` and `points`, and list it here."""

from typing import Any, Protocol

from ..points import Points, Site
from . import attention, gdn, kda, mamba2, mla


class Family(Protocol):
    """A kind of module that holds a cache."""

    def covers(self, module: Any) -> bool: ...

    def points(self, site: Site) -> Points: ...


FAMILIES: tuple[Family, ...] = (attention, mla, mamba2, gdn, kda)
