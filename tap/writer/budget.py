"""Keeps one rank's files of one run within the disk budget: it thins the oldest, and then deletes them."""

from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field

from tapreport.tap.format.step_range import join_stretches

from .segment_file import SegmentFile

# Shares of the budget. The journal gets whatever these leave.
_FINGERPRINTS = 1 / 4  # the newest steps keep theirs within this, and within more while there is room
_EVIDENCE = 1 / 4
_DUMPS = 1 / 2

Signature = tuple[str, str]  # what makes a fault distinct: its kind, and its first checkpoint


@dataclass(eq=False)
class FullSegment:
    """Steps with their fingerprints, and the same steps' journal lines in a hidden file."""

    file: SegmentFile
    journal: SegmentFile | None  # None if it could not be written
    continues: bool = False  # the journal lines have no header: they go on from the last segment's

    @property
    def size(self) -> int:
        return self.file.size + (self.journal.size if self.journal else 0)


@dataclass(eq=False)
class Evidence:
    """It is hidden while full segments have all of its steps."""

    file: SegmentFile
    signatures: set[Signature] = field(default_factory=set)  # empty if it was only asked for


class Budget:
    """Each list has the oldest first. The open segment is the last of its list, and is never given up."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes, self.dump_bytes = max_bytes, 0
        self.full: deque[FullSegment] = deque()
        self.journals: list[SegmentFile] = []
        self.evidence: list[Evidence] = []
        self.open: SegmentFile | None = None
        self.removed: list[tuple[int, int]] = []  # the first and the last step of each stretch that was deleted

    @property
    def used(self) -> int:
        files = [*self.journals, *(each.file for each in self.evidence)]
        return self.dump_bytes + sum(file.size for file in files) + sum(each.size for each in self.full)

    def check_dump_fits(self, size: int) -> None:
        if self.dump_bytes + size > self.max_bytes * _DUMPS:
            raise OSError("dumps have used their half of VLLM_TAP_MAX_MB")

    def make_room(self, size: int) -> int:
        """Returns how much room there is."""
        while (room := self.max_bytes - self.used) < size and self.give_up_oldest(size):
            pass
        return room

    def give_up_oldest(self, coming: int = 0) -> bool:
        """False if there is nothing to give up. `coming` counts as fingerprints if the open segment has them."""
        can_thin = bool(self.full) and self.full[0].file is not self.open
        # A journal that later lines still have to be added to is the last to go.
        awaited = self.journals[-1:] if self.full and self.full[0].continues else []
        journal = next((each for each in self.journals if each is not self.open and each not in awaited), None)
        is_older = journal is not None and can_thin and journal.first_step < self.full[0].file.first_step
        if can_thin and (
            not is_older or sum(each.size for each in self.full) + coming > self.max_bytes * _FINGERPRINTS
        ):
            self._thin(self.full.popleft())
        elif journal:
            self.journals.remove(journal)
            journal.delete()
            self._note_removed(journal)
        return can_thin or journal is not None

    def limit_evidence(self) -> None:
        """First to go is what was only asked for, then what repeats an earlier fault, and last the very first."""
        while len(self.evidence) > 1 and sum(each.file.size for each in self.evidence) > self.max_bytes * _EVIDENCE:
            seen: set[Signature] = set()
            worth = []
            for each in self.evidence:
                worth.append(bool(each.signatures) + (not each.signatures <= seen) + bool(each.signatures and not seen))
                seen |= each.signatures
            self.evidence.pop(worth.index(min(worth))).file.delete()

    def delete_hidden(self) -> None:
        for file in [*(each.journal for each in self.full), *(each.file for each in self.evidence)]:
            if file and file.is_hidden:
                file.delete()

    def _thin(self, segment: FullSegment) -> None:
        for each in self.evidence:
            if each.file.is_hidden and each.file.first_step <= segment.file.last_step + 1:
                with suppress(OSError):
                    each.file.reveal()
        segment.file.delete()  # first, as the disk may be full
        if (lines := segment.journal) is not None:
            lines.last_step = segment.file.last_step
            earlier = next((each for each in self.journals if each.last_step + 1 == lines.first_step), None)
            with suppress(OSError):
                if not segment.continues:
                    lines.reveal()
                    self.journals = sorted([*self.journals, lines], key=lambda file: file.first_step)
                    return
                if earlier:
                    earlier.append_file(lines)
                    return
            lines.delete()
        self._note_removed(segment.file)

    def _note_removed(self, file: SegmentFile) -> None:
        self.removed = join_stretches([*self.removed, (file.first_step, file.last_step)])
