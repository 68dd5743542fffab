"""What the report says of each of the ledger's events."""

from collections.abc import Callable

from tapreport.analyze.checks.base import finding_of
from tapreport.analyze.result.finding import Finding
from tapreport.analyze.result.phrases import count, listed, ranks_named
from tapreport.tap.format.audit import Event
from tapreport.tap.format.records import Checkpoint

Words = tuple[str, str, str | None]  # title, message, next step


def explain(event: Event, seen: int, ranks: list[int], checkpoint: Checkpoint | None, victims: list[str]) -> Finding:
    """`seen` is the step by whose end it had happened."""
    title, message, advice = _KINDS.get(event.kind, _unknown)(event, seen)
    if others := [req for req in victims if req not in (event.req, event.other_req)]:
        message += f" {listed(others, 4)} read that block too."
    return finding_of(
        event,
        title,
        message + (f" Seen on {ranks_named(ranks)}." if len(ranks) > 1 else ""),
        rank=ranks[0],
        ranks=ranks,
        layer=checkpoint.layer if checkpoint else None,
        checkpoint=checkpoint.name if checkpoint else None,
        victims=victims or None,
        evidence={name: value for name, value in event.detail.items() if name != "victims"}
        | {
            "steps": [event.since, seen],
            "slot": event.slot,
            "other_pos": event.other_pos,
            "checkpoints": event.checkpoints,
            "tokens_part_at": None,  # a released key, which applies only to twins
        },
        next=advice,
    )


def old_weights_caveat(requests: int) -> str | None:
    served = f"{count(requests, 'request')} {'was' if requests == 1 else 'were'} served"
    return f"{served} from blocks older than a weight update" if requests else None


def _other(event: Event) -> str:
    return f"position {event.other_pos} of {event.other_req}"


def _more_rows(event: Event) -> str:
    rows = event.detail.get("rows")
    return f" This affects {rows:,} of its rows." if isinstance(rows, int) and rows > 1 else ""


def _kv_changed(event: Event, seen: int) -> Words:
    when = f"about step {seen}" if event.since == seen else f"between steps {event.since} and {seen}"
    layers = listed(event.checkpoints, 4)
    message = f"The row of {event.req} at position {event.pos} (slot {event.slot}) changed in {layers}, {when}."
    if (writer := event.detail.get("writer")) not in (None, event.req):
        message += f" Its block was written by {writer}."
    if isinstance(ended := event.detail.get("ended_readers"), list):
        message += f" {listed(ended, 4)} held that block too, and ended in that time."
    if event.detail.get("zeroed"):
        message += " It is now all zeros."
    elif event.other_req:
        message += f" It now equals the row at {_other(event)}."
    narrow = "record with VLLM_TAP_AUDIT_MB=all to find the exact step" if event.since < seen else None
    return "a cache row changed after it was written", message + _more_rows(event), narrow


def _slot_shared(event: Event, seen: int) -> Words:
    holder = f"{event.other_req} still holds it from position {event.other_pos}"
    holder = holder if event.other_req else "another request still holds it"
    message = f"{event.req} was given block {event.detail.get('block')} for positions from {event.pos}, while {holder}."
    return "two live positions share a cache slot", message, None


def _bad_slot(event: Event, seen: int) -> Words:
    expected = event.detail.get("expected")
    table = "its block table has no block for that position" if expected == -1 else f"its block table says {expected}"
    if event.slot is None or event.slot < 0:
        message = f"{event.req} got slot {event.slot} at position {event.pos}, so its row was never stored; {table}."
        return "a token has no cache slot", message + _more_rows(event), None
    message = f"{event.req} wrote position {event.pos} to slot {event.slot}, but {table}."
    if event.other_req:
        message += f" That slot belongs to {_other(event)}."
    return "a token went to the wrong cache slot", message + _more_rows(event), None


def _stale_block_table(event: Event, seen: int) -> Words:
    message = (
        f"For {event.req} from position {event.pos}, the device's table names block {event.detail.get('block')}, "
        f"and the scheduler gave it block {event.detail.get('expected')}."
    )
    return "the device has the wrong block table", message, None


def _wrong_prefix(event: Event, seen: int) -> Words:
    message = (
        f"{event.req} took {event.detail.get('cached')} tokens from the prefix cache, but what it took at position "
        f"{event.pos} was computed for other tokens, media or adapter: {_other(event)}."
    )
    return "a prefix hit on another prompt's blocks", message + _more_rows(event), None


def _old_weights_prefix(event: Event, seen: int) -> Words:
    message = f"{event.req} reused blocks that {event.other_req} wrote before a weight update."
    return "a prefix hit on blocks from older weights", message, "reset the prefix cache after an update to avoid this"


def _state_changed(event: Event, seen: int) -> Words:
    if event.detail.get("unwritten"):
        message = (
            f"{event.req} took the state after {event.pos} tokens from the prefix cache. Its block was given to "
            f"{event.detail.get('writer')}, which had not yet computed that far."
        )
        return "a prefix hit on a recurrent state that nobody has written", message, None
    message = (
        f"At position {event.pos}, {event.req} starts from a different state than the one written in step "
        f"{event.detail.get('left')}, in {listed(event.checkpoints, 4)}."
    )
    if event.other_req:
        message += f" It is the state after {_other(event)}."
    return "a recurrent state changed between steps", message, None


def _plan_mismatch(event: Event, seen: int) -> Words:
    message = (
        f"At position {event.pos}, {event.req} has {event.detail.get('valid')} valid entries at "
        f"{listed(event.checkpoints)}, and the kernel was planned for {event.detail.get('planned')}."
    )
    return "a sparse-attention plan is too short", message, None


def _null_block(event: Event, seen: int) -> Words:
    message = (
        f"Slot {event.slot} holds a NaN or an infinity in {listed(event.checkpoints, 4)}. It is in the block that "
        "stands for none in block tables, which an attention kernel may read for any request."
    )
    return "the null block is not finite", message, "look for a padding row or a dummy step that writes to the cache"


def _unknown(event: Event, seen: int) -> Words:
    message = f"A newer recorder saw {event.kind} for {event.req} at position {event.pos}."
    return f"cache event {event.kind}", message, "upgrade tapreport to have it explained"


_KINDS: dict[str, Callable[[Event, int], Words]] = {
    "kv_changed": _kv_changed,
    "slot_shared": _slot_shared,
    "bad_slot": _bad_slot,
    "stale_block_table": _stale_block_table,
    "wrong_prefix": _wrong_prefix,
    "old_weights_prefix": _old_weights_prefix,
    "state_changed": _state_changed,
    "plan_mismatch": _plan_mismatch,
    "nonfinite": _null_block,
}
