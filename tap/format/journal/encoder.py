"""Turns steps into journal lines."""

from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from tapreport.tap.format.digests import RankDigest
from tapreport.tap.format.fingerprints import pack
from tapreport.tap.format.records import UNCHECKED, NewRequest, Samples, Step

from .batch import BatchModel
from .columns import encode_column, pack_ints
from .prompts import PromptEncoder

KEY = "journal"
KEYFRAME_LINES = 256  # a damaged line takes the lines up to the next keyframe with it
RETURNED_UNIT = 2.0**-20
ROW_HASH_BITS = 24


class JournalEncoder:
    """For one segment. If a line of it cannot be written, go on with a new encoder."""

    def __init__(self) -> None:
        self._prompts, self._model = PromptEncoder(), BatchModel()
        self._lines = self._step = self._weights = 0
        self._request: dict[str, Any] = {}  # the last one admitted
        self._loaded: list[str | None] | None = None
        self._batch: list[str] = []

    def encode(self, step: Step, digest: RankDigest) -> bytes:
        fields: dict[str, Any] = {"base": self._step}
        if self._lines % KEYFRAME_LINES == 0:
            fields, self._model, self._request, self._loaded, self._batch = {}, BatchModel(), {}, None, []
            self._weights = 0
        self._lines, self._step = self._lines + 1, step.step
        if step.weight_version != self._weights:
            fields["weights"] = self._weights = step.weight_version
        columns = _columns(step) | {"order": self._requests(step, fields)}

        def coder(name: str, predicted: NDArray[Any]) -> NDArray[Any]:
            if (column := encode_column(columns[name], predicted)) is not None:
                fields[name] = column
            return columns[name]

        self._model.code(coder, step.samples is not None, step.adapters is not None)
        if step.samples is not None:
            fields |= _scores(step.samples)
        if step.adapters and step.adapters.loaded != self._loaded:
            fields["loaded"] = self._loaded = step.adapters.loaded
        fields["row_hashes"] = pack_ints(_row_hashes(step))
        events = {
            "sampler_events": step.samples and step.samples.events,
            "adapter_events": step.adapters and step.adapters.events,
            "found": step.found,
            "untaken": _untaken(step),
            "dump": step.dump,
        }
        fields |= {name: value for name, value in events.items() if value}
        if step.audit:
            fields["audit"] = list(vars(step.audit.counts).values())
            fields |= {name: items for name in ("events", "spans") if (items := getattr(step.audit, name))}
        line = digest.to_json() | {KEY: fields}
        return orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE)

    def _requests(self, step: Step, fields: dict[str, Any]) -> NDArray[Any]:
        """Returns the batch's numbers."""
        model = self._model
        if step.finished:
            fields["finished"] = [model.numbers.get(req, req) for req in step.finished]
            model.finish(step.finished)
        if step.admitted:
            fields["admitted"] = [self._admit(request) for request in step.admitted]
        if step.reqs == self._batch and not step.finished:
            return model.order
        self._batch = step.reqs
        if new := [req for req in step.reqs if req not in model.numbers]:
            admitted = {request.req: at for at, request in enumerate(step.admitted)}
            fields["new"] = [admitted.get(req, req) for req in new]
            model.name(new)
        return np.fromiter(map(model.numbers.__getitem__, step.reqs), np.int64, len(step.reqs))

    def _admit(self, request: NewRequest) -> dict[str, Any]:
        """Only the keys in which it differs from the last."""
        tokens, last = np.array(request.tokens, np.int64), self._request
        self._model.admit(request.req, tokens)
        self._request = {name: value for name, value in vars(request).items() if name != "tokens"}
        changed = _changes(self._request, last)
        if "sampling" in changed and last and last["sampling"].keys() == request.sampling.keys():
            changed["sampling_changes"] = _changes(changed.pop("sampling"), last["sampling"])
        return changed | {"prompt": self._prompts.encode(tokens)}


def _changes(new: dict[str, Any], old: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in new.items() if name not in old or old[name] != value}


def _columns(step: Step) -> dict[str, NDArray[Any]]:
    names = "counts", "prefill", "device_computed", "host_computed", "seq_lens", "positions", "tokens"
    columns = {name: getattr(step, name) for name in names}
    if step.adapters:
        columns["adapter_slots"] = np.array(step.adapters.slots, np.int64)
    if (samples := step.samples) is not None:
        none = np.zeros(len(samples.row), bool)
        columns |= {
            "num_sampled": np.bincount(step.token_to_req[samples.row], minlength=len(step.reqs)),
            "row": samples.row,
            "sampled": samples.sampled,
            "greedy": samples.greedy,
            "argmax": np.where(samples.greedy, samples.argmax, -1),
            "behind": np.where(samples.greedy, samples.logit_gap_to_best, 0).astype("<f4").view("<i4"),
            "allowed": none + UNCHECKED if samples.allowed is None else samples.allowed,
            "has_returned": none if samples.returned is None else np.isfinite(samples.returned),
            "returned_checked": none if samples.returned_checked is None else samples.returned_checked,
        }
    return columns


def _scores(samples: Samples) -> dict[str, str]:
    with np.errstate(over="ignore"):
        fields = {"gap": pack(samples.gap.astype("<f2"))}
    if samples.logprob is not None:
        fields["logprob"] = pack(samples.logprob.astype("<f4"))
        if samples.returned is not None:
            has = np.isfinite(samples.returned)
            apart = samples.returned[has].astype(np.float64) - finite_or_zero(samples.logprob[has])
            fields["returned"] = pack_ints(np.rint((apart / RETURNED_UNIT).clip(-(2.0**61), 2.0**61)).astype(np.int64))
    return fields


def finite_or_zero(values: NDArray[Any]) -> NDArray[Any]:
    return np.where(np.isfinite(values), values, 0)


def _row_hashes(step: Step) -> NDArray[Any]:
    """For each request, of all its fingerprints in the step. 0 says that it has none."""
    sums = step.by_request(step.fingerprints.digests())
    return np.asarray(np.maximum((sums >> np.uint64(64 - ROW_HASH_BITS)).view(np.int64), sums != 0))


def _untaken(step: Step) -> list[int]:
    """The checkpoints that no row has."""
    if step.fingerprints.complete:
        return []
    return [int(column) for column in np.flatnonzero(~step.fingerprints.hashes.any(0))]
