"""`--html`: one self-contained page with no script, whose size does not depend on the run's."""

from .content import Page
from .document import write_page

__all__ = ["Page", "write_page"]
