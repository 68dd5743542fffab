"""The messages that the writer takes, its answer, and their bytes."""

from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import orjson
from msgspec import Struct, field

from tapreport.tap.format.records import ErrorRecord, Header
from tapreport.tap.format.weights import WeightsRecord
from tapreport.tap.settings import Settings, SettingsChange

from .audit import AuditMessage
from .ring import Bytes, RingSlice
from .step import BatchMessage, LostStepMessage, StepMessage


class StartMessage(Struct, tag=True):
    """A writer's first."""

    settings: Settings
    header: Header
    changes_read: int  # the offset in the file of `tapreport set`
    step: int  # above 0 for a writer that replaces one that died
    live: int


class WeightsMessage(Struct, tag=True):
    step: int  # the last one before these weights
    record: WeightsRecord  # without the hashes, norms and counts
    numbers: RingSlice  # for each tensor, its hash, and as float64 its count of non-finite values and sum of squares


class AdapterMessage(Struct, tag=True):
    """The engine has loaded a LoRA adapter. The writer hashes it."""

    step: int
    adapter_id: int
    adapter: str  # as in `NewRequest`
    weights: dict[str, Bytes]


class SettingsMessage(Struct, tag=True):
    """They hold after step `step`."""

    step: int
    settings: Settings


class ErrorMessage(Struct, tag=True):
    record: ErrorRecord


class EndMessage(Struct, tag=True):
    """Without an error the engine is shutting down, and this is the last message."""

    step: int
    error: str | None = None


Message = (
    StartMessage
    | BatchMessage
    | StepMessage
    | LostStepMessage
    | AuditMessage
    | WeightsMessage
    | AdapterMessage
    | SettingsMessage
    | ErrorMessage
    | EndMessage
)


class Feedback(Struct, omit_defaults=True):
    log_read: int = 0  # the offsets up to which the writer has no more need of the messages and the rings
    numbers_read: int = 0
    vectors_read: int = 0
    step: int = 0  # the last that it has handled
    path: str | None = None  # the tap's first file
    no_longer_twins: list[str] = field(default_factory=list)  # requests whose vectors are no longer needed
    stop_holding_rows: bool = False  # no more splits will be dumped
    resend_block_tables: bool = False  # the ledger has lost track, and needs a snapshot
    changes: list[SettingsChange] = field(default_factory=list)  # from `tapreport set`
    changes_read: int | None = None


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, value.tobytes()
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Path):
        return bytes(value)
    return orjson.loads(orjson.dumps(value))  # such as a subclass of str, which msgspec refuses


def _typed(kind: type, value: Any) -> Any:
    return Path(value.decode(errors="surrogateescape")) if kind is Path else np.ndarray(value[1], value[0], value[2])


encode_message = msgspec.msgpack.Encoder(enc_hook=_plain).encode
decode_message = msgspec.msgpack.Decoder(Message, dec_hook=_typed).decode
