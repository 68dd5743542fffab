"""Carries the requests that came and went in lost steps over to the next step."""

from tapreport.tap.format.records import NewRequest


class RequestChanges:
    def __init__(self) -> None:
        self._finished: list[str] = []
        self._admitted: dict[str, NewRequest] = {}

    def add(self, finished: list[str], admitted: list[NewRequest]) -> None:
        """A request that came and went in between is left out."""
        self._finished += [req for req in finished if self._admitted.pop(req, None) is None]
        self._admitted.update((request.req, request) for request in admitted)

    def take(self) -> tuple[list[str], list[NewRequest]]:
        changes = self._finished, list(self._admitted.values())
        self._finished, self._admitted = [], {}
        return changes
