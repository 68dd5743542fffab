"""How much the text report may say of each thing."""

from dataclasses import dataclass, replace

SCREEN_ROWS, SCREEN_COLUMNS = 50, 120


@dataclass(frozen=True)
class Room:
    findings: int = 8  # in each section
    explained: int = 8  # those of them that have their message
    requests: int = 12
    decoded: int = 12  # those of them that are shown as text too
    runs: int = 4  # other than the one that was read
    headers: bool = True  # glm53's, in full
    coverage: bool = True  # what each check covered, and not only its name
    blind_spots: int = 12


def _shrinking(*cuts: dict[str, int | bool]) -> list[Room]:
    rooms = [Room()]
    for cut in cuts:
        rooms.append(replace(rooms[-1], **cut))  # type: ignore[arg-type]
    return rooms


# The first that fits the screen is used. What was found is the last to go.
ROOMS = _shrinking(
    {"headers": False},
    {"decoded": 2},
    {"requests": 8},
    {"coverage": False},
    {"requests": 4, "runs": 2},
    {"findings": 4, "blind_spots": 6},
    {"explained": 2, "requests": 2},
    {"explained": 1, "decoded": 1, "runs": 1},
    {"findings": 2, "explained": 0, "decoded": 0, "blind_spots": 3},
)
