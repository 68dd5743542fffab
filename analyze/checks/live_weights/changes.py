"""What an update or a wake-up did to one replica's weights."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

from tapreport.analyze.result.finding import Finding, Severity
from tapreport.analyze.result.phrases import count, ranks_named
from tapreport.analyze.result.weight_findings import weights_finding
from tapreport.tap.format.weights import DISCARD, RELOAD, UPDATE, WAKE, Weight, WeightsRecord
from tapreport.tap.noise import limits

Test = Callable[[Weight, Weight], bool]


@dataclass(frozen=True)
class Change:
    before: WeightsRecord
    after: WeightsRecord
    sends: int = 0  # how many updates in a row have brought the parameters that it had before

    @property
    def sends_after(self) -> int:
        """An engine that reads its own files again, as after a sleep, is no trainer."""
        if UPDATE not in self.after.causes or RELOAD in self.after.causes:
            return self.sends
        return 1 + self.sends * all(new.buffer or old.hash == new.hash for old, new in self.pairs)

    @property
    def follows(self) -> bool:
        """False if the record of an update in between was lost. A reset counts as an update."""
        return self.after.weights - self.before.weights <= (DISCARD in self.after.causes)

    @cached_property
    def pairs(self) -> list[tuple[Weight, Weight]]:
        old = {weight.name: weight for weight in self.before.tensors}
        return [(old[new.name], new) for new in self.after.tensors if new.name in old]


def judge_changes(changes: dict[int, Change], step: int) -> Iterator[Finding]:
    """`changes` is by rank."""
    if updates := {rank: change for rank, change in changes.items() if UPDATE in change.after.causes}:
        yield from _judge_update(updates, step)
    wakes = {rank: change for rank, change in changes.items() if rank not in updates and change.follows}
    names, ranks = _where(wakes, lambda old, new: old.hash != new.hash and not new.moves)
    if names:
        woken = WAKE in changes[ranks[0]].after.causes
        message = f"On {ranks_named(ranks)}, {{}} changed {'in sleep' if woken else 'in a reset'}, and no update came."
        title = "weights changed without an update"
        yield weights_finding(names, "weights_lost", "fault", title, message, step=step, rank=ranks[0], ranks=ranks)
    names, ranks = _where(changes, lambda old, new: new.buffer and "float" in new.dtype and old.norm > 0 == new.norm)
    if names:
        message = f"On {ranks_named(ranks)}, an update or a wake-up left only zeros in {{}}."
        yield weights_finding(
            names, "weights_lost", "fault", "buffers were lost", message, step=step, rank=ranks[0], ranks=ranks
        )


def _judge_update(updates: dict[int, Change], step: int) -> Iterator[Finding]:
    changed, _ = _where(updates, lambda old, new: not new.buffer and old.hash != new.hash)
    kept, ranks = _where(updates, lambda old, new: not new.buffer and old.hash == new.hash)
    if changed and kept:
        message = f"It changed {count(len(changed), 'parameter')}, and on {ranks_named(ranks)} not {{}}."
        yield weights_finding(
            kept, "weights_unchanged", "note", "an update left some weights", message, step=step, ranks=ranks
        )
    elif kept:
        excuse = _excuse(list(updates.values()))
        message = f"All {count(len(kept), 'parameter')} have the bits that they had before the update. {excuse or ''}"
        if (sends := min(update.sends_after for update in updates.values())) > limits.MOST_SENDS_OF_THE_SAME:
            message += f"{sends} updates in a row have brought these weights. "
        if all(update.after.received == 0 for update in updates.values()):
            message += "The model's loader was given no tensor that it knows."
        severity: Severity = "note" if excuse else "fault"
        yield weights_finding(
            [], "weights_unchanged", severity, "an update changed nothing", message.strip(), step=step, ranks=ranks
        )


def _excuse(updates: list[Change]) -> str | None:
    if all(update.after.received == 0 for update in updates):
        return None
    if DISCARD in updates[0].after.causes:
        if RELOAD not in updates[0].after.causes and all(
            u.sends_after > limits.MOST_SENDS_OF_THE_SAME for u in updates
        ):
            return None
        return "They had been discarded, so it may only have restored them."
    if updates[0].before.weights == 0:
        return "A trainer's first update often sends the weights that the server started with."
    return None


def _where(changes: dict[int, Change], test: Test) -> tuple[list[str], list[int]]:
    """The weights that pass `test`, and the ranks that have one."""
    found = {rank: [new.name for old, new in change.pairs if test(old, new)] for rank, change in changes.items()}
    return list(dict.fromkeys(name for names in found.values() for name in names)), [r for r in found if found[r]]
