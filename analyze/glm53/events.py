"""The events that the glm53 recorder wrote, and its sampled tokens."""

import math
from dataclasses import replace
from typing import Any

from tapreport.analyze.checks.base import Check, Context
from tapreport.analyze.reader.foreign import Fields
from tapreport.analyze.reader.stream import StepGroup
from tapreport.analyze.result.finding import Coverage, Finding, Severity
from tapreport.analyze.result.phrases import count, ranks_named
from tapreport.tap.format.roles import layer_in_name

from .record import Glm53Step

Placed = tuple[Finding, int | None, str | None]  # the arguments of `Check.report`


class Glm53EventCheck(Check[Glm53Step]):
    def __init__(self, context: Context[Glm53Step]) -> None:
        super().__init__(context)
        self._sampled = 0

    def on_step(self, group: StepGroup[Glm53Step]) -> None:
        req = self.context.req
        self.rows += max(step.wanted_rows(req) for step in group.records.values())
        self._sampled += max(sum(req in sample["req"] for sample in step.sample) for step in group.records.values())
        alike: dict[str, tuple[Placed, list[int]]] = {}
        for rank, step in group.records.items():
            found = [_event(step, kind, event) for kind, events in step.events.items() for event in events]
            for placed in found + [placed for sample in step.sample for placed in _sample_findings(step, sample)]:
                if placed[0].req is None or req in placed[0].req:
                    alike.setdefault(repr(placed), (placed, []))[1].append(rank)
        for (finding, checkpoint_index, after), ranks in alike.values():
            message = f"On {ranks_named(ranks)}: {finding.message}"
            self.report(
                replace(finding, step=group.step, rank=ranks[0], ranks=ranks, message=message), checkpoint_index, after
            )

    def coverage(self) -> list[Coverage]:
        watched = f"the recorder's own watch on counters, plans, states and cache rows, over {count(self.rows, 'row')}"
        sampled = f"{count(self._sampled, 'sampled token')}; the tap has no sampling settings, so a miss is a note"
        return [
            Coverage.of("events", self.rows, watched, "no rows"),
            Coverage.of("sampler", self._sampled, sampled, "no token was sampled"),
            Coverage("nonfinite", False, reason="a glm53 tap holds only hashes; just the sampler's gap can show a NaN"),
        ]


def _event(step: Glm53Step, kind: str, event: Any) -> Placed:
    if kind == "err":
        return Finding("recorder_error", "note", "the recorder failed", str(event), missing_evidence=True), None, None
    if kind == "host_dev_mismatch":
        return _counters(step, str(event)), None, None
    fields = event if isinstance(event, dict) else {"event": event}
    req, checkpoint = fields.get("req"), fields.get("cp")
    layer = layer_in_name(checkpoint)
    severity: Severity = "fault"
    if kind == "plan_mismatch":
        planned, valid = fields.get("planned"), fields.get("valid")
        if isinstance(planned, int) and isinstance(valid, int) and planned >= valid:
            severity = "note"  # the plan is an upper bound
        title = f"the attention plan is {'longer' if severity == 'note' else 'shorter'} than the row's valid count"
        message = f"{req} has {planned} tokens planned and {valid} valid at {checkpoint}."
    elif kind == "state_changed":
        title = f"recurrent state changed between steps at {checkpoint}"
        message = f"state {fields.get('state')} of {req} is not what its last step wrote."
    else:
        named = fields.get("layer")
        layer = named if isinstance(named, int) else layer_in_name(f"L{named}") or layer_in_name(str(named))
        checkpoint = next((name for name in step.cps if name.startswith(f"L{layer}.mla.cache_reread")), None)
        title = f"a cache row changed between steps in layer {named if layer is None else layer}"
        message = f"slot {fields.get('slot')} of {req} is not what was written there."
    where: Fields = {
        "req": None if req is None else str(req),
        "pos": fields.get("pos"),
        "layer": layer,
        "checkpoint": checkpoint,
    }
    return Finding(kind, severity, title, message, evidence=fields, **where), step.index_of(checkpoint), "pair_split"


def _counters(step: Glm53Step, req: str) -> Finding:
    row = step.row_of(req)
    host, device = row.get("nc_host"), row.get("nc_dev")
    # With drafts in flight, the host's count is only an upper bound.
    optimistic = step.has_extra_tokens and isinstance(host, int) and isinstance(device, int) and host > device
    message = f"for {req}, the host counts {host} computed tokens and the device {device}."
    return Finding(
        "host_dev_mismatch",
        "note" if optimistic else "fault",
        "host and device counters disagree",
        message + (" That is healthy if the server speculates." if optimistic else ""),
        req=req,
        pos=row.get("pos"),
        evidence={"host": host, "device": device},
    )


def _sample_findings(step: Glm53Step, sample: Fields) -> list[Placed]:
    req, sampled, argmax, gap = sample["req"], sample.get("sampled"), sample.get("argmax"), sample.get("gap")
    found = []
    if isinstance(gap, float) and math.isnan(gap):
        message = f"the gap between the two best logits of {req} is NaN."
        found.append(Finding("nonfinite", "fault", "the logits are not finite", message, checkpoint="logits"))
    if sampled is not None and sampled != argmax:
        message = f"{req} got token {sampled}, and its argmax was {argmax}. That is a fault only if it was greedy."
        evidence = {"sampled": sampled, "argmax": argmax, "gap": gap}
        found.append(Finding("sampler", "note", "a request did not get its argmax", message, evidence=evidence))
    return [(replace(finding, req=req, pos=step.row_of(req).get("pos")), None, "sampler") for finding in found]
