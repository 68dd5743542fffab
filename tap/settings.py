"""The `VLLM_TAP*` variables."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

from .format.step_range import StepRange

Level = Literal["light", "ops", "deep"]
Vectors = Literal["off", "split"] | StepRange
T = TypeVar("T")

VARIABLES = (
    "VLLM_TAP",
    *(f"VLLM_TAP_{name}" for name in ("DIR", "REQ", "ROWS", "VECTORS", "MAX_MB", "AUDIT_MB", "CHECKPOINTS")),
)
_OFF = ("0", "off", "false", "no")
_LEVELS: dict[str, Level | None] = {
    **dict.fromkeys(_OFF),
    **dict.fromkeys(("1", "light", "on", "true", "yes"), "light"),
    "ops": "ops",
    "deep": "deep",
}


class SettingError(ValueError):
    """A variable has a value that cannot work. The message names it."""


@dataclass(frozen=True)
class Settings:
    level: Level = "light"
    folder: Path = Path("vllm-tap")
    req: str = ""
    rows: int | None = 16  # None: all
    vectors: Vectors = "split"
    max_bytes: int = 4096 << 20
    audit_mb: float | None = None  # None: the device's default

    def describe(self) -> dict[str, object]:
        vectors = "all" if self.vectors == StepRange() else str(self.vectors)
        rows = "all" if self.rows is None else self.rows
        sizes = {
            "max_mb": self.max_bytes / (1 << 20),
            "audit_mb": "all" if self.audit_mb == math.inf else self.audit_mb,
        }
        return {"req": self.req, "rows": rows, "vectors": vectors, **sizes}

    def audit_bytes(self, device: str) -> int:
        """How much of the cache a step reads again. Either default is a small part of what the step reads anyway."""
        default = 2 if device == "cpu" else 64
        return int(min(default if self.audit_mb is None else self.audit_mb, 1 << 30) * (1 << 20))


def read_settings(environ: Mapping[str, str]) -> Settings | None:
    """The settings, or None when the tap is off. An empty variable has its default."""

    def read(name: str, parse: Callable[[str], T], default: T, expected: str) -> T:
        text = _bare(environ.get(name, ""))
        try:
            return parse(text.lower()) if text else default
        except (KeyError, ValueError):
            raise SettingError(f"{name}={environ[name]!r} is not valid: use {expected}") from None

    level = read("VLLM_TAP", _LEVELS.__getitem__, None, "1, light, ops, deep, or 0 for off")
    if level is None:
        return None
    default = Settings()
    return Settings(
        level=level,
        folder=_folder(_bare(environ.get("VLLM_TAP_DIR", "")) or str(default.folder)),
        req=_bare(environ.get("VLLM_TAP_REQ", "")),
        rows=read("VLLM_TAP_ROWS", _rows, default.rows, "a number of rows, or all"),
        vectors=read("VLLM_TAP_VECTORS", _vectors, default.vectors, "off, split, all, or a step range such as 200-320"),
        max_bytes=read("VLLM_TAP_MAX_MB", _bytes, default.max_bytes, "a number of megabytes above 0"),
        audit_mb=read("VLLM_TAP_AUDIT_MB", _audit, default.audit_mb, "a number of megabytes, or all"),
    )


def _bare(text: str) -> str:
    """Docker's `--env-file` and a Compose list keep the quotes that a shell would take off."""
    text = text.strip()
    return text[1:-1].strip() if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'" else text


def _folder(text: str) -> Path:
    try:
        return Path(text).expanduser()
    except (RuntimeError, ValueError):
        raise SettingError(f"VLLM_TAP_DIR={text!r} is not valid: that home folder is unknown") from None


def _rows(text: str) -> int | None:
    if text == "all":
        return None
    if int(text) < 0:
        raise ValueError(text)
    return min(int(text), 1 << 30)


def _vectors(text: str) -> Vectors:
    named: dict[str, Vectors] = {**dict.fromkeys(_OFF, "off"), "split": "split", "all": StepRange()}
    return named.get(text) or StepRange.parse(text)


def _bytes(text: str) -> int:
    size = float(text) * (1 << 20)
    if not 1 <= size < math.inf:
        raise ValueError(text)
    return int(size)


def _audit(text: str) -> float | None:
    size = math.inf if text == "all" else float(text)
    if not size >= 0:
        raise ValueError(text)
    return size
