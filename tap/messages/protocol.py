"""The messages that the writer takes, and its answer to each."""

from typing import NamedTuple

from msgspec import Struct, field

from tapreport.tap.format.records import ErrorRecord
from tapreport.tap.format.weights import WeightsRecord

from .audit import AuditMessage
from .ring import Bytes
from .step import StepMessage


class WeightsMessage(NamedTuple):
    step: int  # the last one before these weights
    record: WeightsRecord


class AdapterMessage(NamedTuple):
    """The engine has loaded a LoRA adapter. The writer hashes it."""

    step: int
    adapter_id: int
    adapter: str  # as in `NewRequest`
    weights: dict[str, Bytes]


Message = StepMessage | AuditMessage | WeightsMessage | AdapterMessage | ErrorRecord


class Feedback(Struct):
    numbers_read: int = 0  # the ring offset up to which the writer has read
    vectors_read: int = 0
    no_longer_twins: list[str] = field(default_factory=list)  # requests whose vectors are no longer needed
    stop_holding_rows: bool = False  # no more splits will be dumped
    resend_block_tables: bool = False  # the ledger has lost track, and needs a snapshot
