"""The few bytes of a step by which tensor-parallel ranks are compared when their fingerprints are not written."""

import zlib
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import orjson
from numpy.typing import NDArray

from .fingerprints import pack, unpack
from .hashing import GAMMA

if TYPE_CHECKING:
    from .records import Step

KEY = "digest"
SUMS = 2
# Each is a CRC. `rows` is of the choice of fingerprinted rows, `replicated` of those rows' replicated checkpoints,
# and `hidden` of the one among these that the sums are of.
CRCS = np.dtype(
    [(name, "<u2") for name in ("batch", "fed", "slots", "sampled", "rows", "hidden")] + [("replicated", "<u4")]
)
# For each request: a byte of its inputs and sampled tokens, and sums of its last row's last replicated hidden state.
_REQUEST = np.dtype([("check", "u1"), ("sums", "<f2", SUMS)])
_LARGEST = float(np.finfo(np.float16).max)


@dataclass(frozen=True)
class RankDigest:
    step: int
    time: float
    crcs: tuple[int, ...]
    checks: NDArray[np.uint8]
    sums: NDArray[np.float16]  # NaN where the request has no such row

    @classmethod
    def of(cls, step: "Step", replicated: NDArray[Any], hidden: int | None) -> Self:
        """For a step with fingerprints. The last two arguments are what `Header.digest_columns` gives."""
        samples, fingerprints = step.samples, step.fingerprints
        batch = _crc_of_names(tuple(step.reqs)), step.counts, step.device_computed, step.seq_lens, step.positions
        sampled = (samples.row, samples.sampled) if samples else ()
        measured = () if hidden is None else (fingerprints.hashes[:, hidden],)
        groups = batch, (step.tokens,), (step.slots,), sampled, (step.rows,), measured
        crcs = *(_crc(*parts) & 0xFFFF for parts in groups), _crc(fingerprints.hashes.take(replicated, 1))
        words = step.tokens + 3 * step.positions + 5 * step.slots.sum(0)
        if samples:
            words[samples.row] += 7 * samples.sampled
        checks = np.add.reduceat(words, step.query_start_loc).view(np.uint64) * np.uint64(GAMMA) >> np.uint64(56)
        sums = np.full((len(step.reqs), SUMS), np.nan, "<f2")
        if hidden is not None:
            rows = fingerprints.hashes[:, hidden].nonzero()[0]
            sums[step.row_to_req[rows]] = np.minimum(
                np.maximum(fingerprints.sums(hidden, SUMS)[rows], -_LARGEST), _LARGEST
            )
        return cls(step.step, step.time, crcs, checks.astype(np.uint8), sums)

    @classmethod
    def decode(cls, fields: dict[str, Any]) -> Self:
        """Raises ValueError or TypeError for a record of the wrong shape."""
        data, step = unpack(fields[KEY], np.uint8, (-1,)), fields["step"]
        if type(step) is not int or len(data) < CRCS.itemsize:
            raise ValueError("its step or its digest is damaged")
        crcs, requests = data[: CRCS.itemsize].view(CRCS)[0].item(), data[CRCS.itemsize :].view(_REQUEST)
        return cls(step, float(fields["time"]), crcs, requests["check"], requests["sums"])

    def to_json(self) -> dict[str, Any]:
        data = np.empty(CRCS.itemsize + len(self.checks) * _REQUEST.itemsize, np.uint8)
        data[: CRCS.itemsize].view(CRCS)[0], requests = self.crcs, data[CRCS.itemsize :].view(_REQUEST)
        requests["check"], requests["sums"] = self.checks, self.sums
        return {"step": self.step, "time": self.time, KEY: pack(data)}

    def encode(self) -> bytes:
        return orjson.dumps(self.to_json(), option=orjson.OPT_APPEND_NEWLINE)


@lru_cache(2)
def _crc_of_names(reqs: tuple[str, ...]) -> bytes:
    return zlib.crc32("\n".join(reqs).encode()).to_bytes(4, "little")


def _crc(*parts: Any) -> int:
    crc = 0
    for part in parts:
        crc = zlib.crc32(part if isinstance(part, bytes) else part.tobytes(), crc)
    return crc
