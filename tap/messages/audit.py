"""What the cache reader tells the ledger."""

from dataclasses import dataclass

from msgspec import Struct, field

from tapreport.tap.format.types import Ints

from .block_tables import BlockTableUpdates, CacheGroupSpec, CacheRows
from .ring import RingSlice, TensorSlot


@dataclass(frozen=True)
class HashColumn:
    """One layer's column in a cache group's hashes."""

    checkpoint: str
    first: int  # the index of its first element in the unsharded row
    width: int


@dataclass(frozen=True)
class CacheLayout:
    specs: dict[int, CacheGroupSpec]
    columns: dict[int, list[HashColumn]]
    max_num_reqs: int
    loads_blocks: bool  # a KV connector may fill blocks where the recorder cannot see it
    shared_pool: bool = False  # all groups draw their block ids from one pool


class AuditInputs(Struct, omit_defaults=True):
    """Each dict is by cache group. Hashes are int32 [rows, layers], and sums float32."""

    updates: BlockTableUpdates = field(default_factory=BlockTableUpdates)
    layout: CacheLayout | None = None  # if set, start a new ledger: `updates` is then a snapshot
    written: dict[int, TensorSlot] = field(default_factory=dict)  # of the step's rows that have no fingerprint
    audited: dict[int, tuple[Ints, TensorSlot]] = field(default_factory=dict)  # older rows' slots, and their hashes now
    null_sums: dict[int, tuple[int, TensorSlot]] = field(default_factory=dict)  # of the null block, from that slot on
    # With a KV connector: the sums of the rows that were written, and new requests' cached rows, hashes and sums.
    written_sums: dict[int, TensorSlot] = field(default_factory=dict)
    loaded: dict[int, tuple[CacheRows, TensorSlot, TensorSlot]] = field(default_factory=dict)
    unspanned: int = 0  # their cached rows that were left out
    block_tables: dict[int, tuple[int, TensorSlot]] = field(default_factory=dict)  # the device's, from that column on
    # Recurrent states' hashes, before and after the forward pass: [requests * states, 2 * layers], with the layers of
    # all recurrent groups. First come those of whole states, with 0 where none was read, and then those of samples.
    states: tuple[TensorSlot, TensorSlot] | None = None
    num_accepted_tokens: TensorSlot | None = None  # with drafts, this says which state a request starts from
    unaudited: int = 0  # rows that were freed with no final audit
    waiting: int = 0  # live rows that the step did not re-check


class AuditMessage(Struct, tag=True):
    """A final audit, between step `step` and the next."""

    step: int
    audit: AuditInputs
    numbers: RingSlice | None  # None if no row was read, or the ring was full
