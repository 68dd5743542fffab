"""The `VLLM_TAP*` variables, and what `tapreport set` changes of them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, TypeVar

from .format.step_range import StepRange

Level = Literal["light", "ops", "deep"]  # which checkpoints are taken
Output = Literal["off", "journal", "fingerprints"]  # what is written of them
Vectors = Literal["off", "split"] | StepRange
T = TypeVar("T")

VARIABLES = (
    "VLLM_TAP",
    *(f"VLLM_TAP_{name}" for name in ("DIR", "REQ", "ROWS", "VECTORS", "MAX_MB", "AUDIT_MB", "CHECKPOINTS")),
)
_OFF = ("0", "off", "false", "no")
_LEVELS: dict[str, tuple[Level, Output]] = {
    **dict.fromkeys(_OFF, ("light", "off")),
    "guard": ("light", "journal"),
    **dict.fromkeys(("1", "light", "on", "true", "yes"), ("light", "fingerprints")),
    "ops": ("ops", "fingerprints"),
    "deep": ("deep", "fingerprints"),
}
_VECTORS = "off, split, all, or a step range such as 200-320"


class SettingError(ValueError):
    """A variable has a value that cannot work. The message names it."""


@dataclass(frozen=True)
class SettingsChange:
    """One call of `tapreport set`, in its own words. None leaves a setting as it is."""

    id: str
    level: str | None = None
    req: str | None = None
    vectors: str | None = None
    flush: bool = False


@dataclass(frozen=True)
class Settings:
    level: Level = "light"
    folder: Path = Path("vllm-tap")
    req: str = ""
    rows: int | None = 16  # None: all
    vectors: Vectors = "split"
    max_bytes: int = 4096 << 20
    audit_mb: float | None = None  # None: the device's default
    output: Output = "fingerprints"

    @property
    def level_name(self) -> str:
        """As `VLLM_TAP` has it."""
        return {"off": "off", "journal": "guard", "fingerprints": self.level}[self.output]

    def changed(self, change: SettingsChange) -> "Settings":
        """The checkpoints stay, as they may be part of a compiled graph."""
        level, output = _LEVELS.get(str(change.level).strip().lower(), (None, self.output))
        if change.level is not None and level != "light":
            why = ": ops and deep need a restart" if level else ""
            raise SettingError(f"--level {change.level!r} is not valid: use off, guard or light{why}")
        try:
            vectors = self.vectors if change.vectors is None else _vectors(change.vectors.strip().lower())
        except ValueError:
            raise SettingError(f"--vectors {change.vectors!r} is not valid: use {_VECTORS}") from None
        return replace(self, output=output, req=self.req if change.req is None else change.req, vectors=vectors)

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

    @property
    def reads_all_states(self) -> bool:
        """The levels that look inside a layer are for finding a fault, and give recurrent states no default budget."""
        return self.level != "light" and self.audit_mb is None


def read_settings(environ: Mapping[str, str]) -> Settings | None:
    """The settings, or None when the tap is off. An empty variable has its default."""

    def read(name: str, parse: Callable[[str], T], default: T, expected: str) -> T:
        text = _bare(environ.get(name, ""))
        try:
            return parse(text.lower()) if text else default
        except (KeyError, ValueError):
            raise SettingError(f"{name}={environ[name]!r} is not valid: use {expected}") from None

    level, output = read("VLLM_TAP", _LEVELS.__getitem__, _LEVELS["off"], "guard, 1, light, ops, deep, or 0 for off")
    if output == "off":
        return None
    default = Settings()
    return Settings(
        level=level,
        output=output,
        folder=_folder(_bare(environ.get("VLLM_TAP_DIR", "")) or str(default.folder)),
        req=_bare(environ.get("VLLM_TAP_REQ", "")),
        rows=read("VLLM_TAP_ROWS", _rows, default.rows, "a number of rows, or all"),
        vectors=read("VLLM_TAP_VECTORS", _vectors, default.vectors, _VECTORS),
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
