"""The report as text: the verdict, the place, the evidence and the next command, then the sections."""

import json
from collections.abc import Iterable
from datetime import UTC, datetime
from functools import cached_property
from itertools import islice

from ...tap.steps import StepRange
from ..findings import Finding, Verdict
from ..phrases import count, shortened
from ..report import Report
from ..runs import Run
from ..scratch import PairStep
from .folding import Fold, fold
from .room import ROOMS, SCREEN_COLUMNS, SCREEN_ROWS, Room
from .summary import headline, limit, run_summary, steps_read
from .terminal import Draft, Terminal, place_of
from .text_tokens import TokenSection

_SECTIONS = ("pairs", "events", "ranks")
_MOST_CONSEQUENCES = 3
_LONGEST_MESSAGE = 900


def write_report_text(report: Report) -> None:
    """Abridged to one screen, unless `--steps` or `--req` has narrowed it."""
    text, query = _Text(report), report.query
    if query.req or query.steps != StepRange():
        text.write(Terminal(), None)
        return
    for room in ROOMS:
        text.write(draft := Draft(SCREEN_COLUMNS), room, list_pairs=False)
        if draft.rows <= SCREEN_ROWS:
            break
    text.write(Terminal(), room)


class _Text:
    def __init__(self, report: Report) -> None:
        self._report = report
        self._root = report.cause if report.verdict is Verdict.FAULT else None
        self._tokens = TokenSection(report, self._root)

    def write(self, out: Terminal, room: Room | None, list_pairs: bool = True) -> None:
        """With no `room`, it writes everything."""
        self._verdict(out, room)
        if self._report.run:
            self._runs(out, self._report.run, room)
        for section in _SECTIONS:
            self._section(out, section, room)
            for pair in self._report.scratch.pairs() if section == "pairs" and list_pairs else ():
                out.line("  ", _pair_line(pair))
        self._tokens.write(out, room)
        self._coverage(out, room)

    def _verdict(self, out: Terminal, room: Room | None) -> None:
        report = self._report
        if cause := report.cause:
            out.verdict(report.verdict, _cut(headline(report), room, 1), place_of(cause))
            out.sentences(shortened(cause.message, _LONGEST_MESSAGE) if room else cause.message)
        elif report.verdict is Verdict.CLEAN:
            notes = report.scratch.count_findings()
            out.verdict(report.verdict, headline(report), count(notes, "note") if notes else "")
        else:
            out.verdict(report.verdict, headline(report))
            out.line("  ", _why_nothing(report))
        if self._root:
            following, rest = self._consequences
            for finding in following:
                out.line("  then: ", _cut(finding.title, room, 1), "    ", (place_of(finding), "dim"))
            if rest:
                out.line(f"  {count(rest, 'more fault')} below.")
            if self._root.next:
                out.line("  next: ", (self._root.next, "cyan"))

    @cached_property
    def _consequences(self) -> tuple[list[Finding], int]:
        """The next few kinds of fault in the first fault's requests, and how many faults are left."""
        assert self._root
        involved, following, rest = {self._root.req, self._root.other_req} - {None}, {self._root.title: self._root}, 0
        for finding in islice(self._report.scratch.findings(), 1, None):
            if finding.severity != "fault":
                break
            fresh = finding.title not in following and len(following) <= _MOST_CONSEQUENCES
            if fresh and involved & {finding.req, finding.other_req}:
                following[finding.title] = finding
            else:
                rest += 1
        return list(following.values())[1:], rest

    def _runs(self, out: Terminal, run: Run, room: Room | None) -> None:
        out.line()
        out.line((f"run {run.id}", "bold"), f"  {_cut(run_summary(run), room, 1)} · {steps_read(self._report)}")
        for rank, header in run.glm53_headers.items() if room is None or room.headers else ():
            out.line((f"  rank {rank}: {json.dumps(header) if header else 'no header'}", "dim"))
        others = self._report.other_runs[::-1]
        for other in others[: room.runs if room else None]:
            out.line(f"  not read: --run {other.id}  ", (_cut(run_summary(other), room, 1) + _started(other), "dim"))
        if room and len(others) > room.runs:
            out.line(f"  not read: {count(len(others) - room.runs, 'more run')}, which --json lists")

    def _findings(self, section: str) -> Iterable[Finding]:
        return self._report.findings(lambda finding: _section_of(finding) == section)

    @cached_property
    def _folds(self) -> dict[str, tuple[list[Fold], int]]:
        return {section: fold(self._findings(section), ROOMS[0].findings) for section in _SECTIONS}

    def _section(self, out: Terminal, section: str, room: Room | None) -> None:
        out.heading(section)
        entries: Iterable[Fold] = map(Fold.of, self._findings(section)) if room is None else ()
        hidden = shown = 0
        if room:
            folds, hidden = self._folds[section]
            entries, hidden = folds[: room.findings], hidden + sum(each.times for each in folds[room.findings :])
        for shown, entry in enumerate(entries, 1):
            finding = entry.first
            severity = f"{finding.severity:5}", "red" if finding.severity == "fault" else "yellow"
            out.line("  ", severity, f"  {_cut(finding.title, room, 1)}    ", (place_of(finding), "dim"))
            if finding != self._root and (room is None or shown <= room.explained):
                out.line(" " * 9, _cut(finding.message, room, 3))
            if entry.repeats:
                out.line(" " * 9, f"{entry.repeats}.")
        if hidden:
            out.line(f"  {count(hidden, 'more finding')}: --steps, --req and --json list them all")
        if not shown:
            ran = {check.name if check.name in _SECTIONS else "events" for check in self._report.checks if check.ran}
            out.line("  nothing found" if section in ran else "  not checked")

    def _coverage(self, out: Terminal, room: Room | None) -> None:
        out.heading("checked")
        ran = [check for check in self._report.checks if check.ran]
        if ran and (room is None or room.coverage):
            for check in ran:
                out.line(f"  {check.name:12} {check.detail}")
        else:
            out.line("  ", "rows of " * bool(ran), " · ".join(f"{c.name} {c.rows:,}" for c in ran) or "nothing")
        out.heading("not checked")
        spots = [check for check in self._report.checks if not check.ran]
        for check in spots[: room.blind_spots if room else None]:
            out.line(f"  {check.name:12} {_cut(check.reason or '', room, 2)}")
        if room and (hidden := spots[room.blind_spots :]):
            names = ", ".join(dict.fromkeys(check.name for check in hidden))
            out.line(f"  {f'{len(hidden)} more':12} {names}: --json says why")
        out.line(f"  {'limit':12} {limit(self._report).reason}")


def _cut(text: str, room: Room | None, rows: int) -> str:
    return shortened(text, rows * SCREEN_COLUMNS - 20) if room else text


def _why_nothing(report: Report) -> str:
    if report.span.count and report.query.req:
        return f"No request id contains {report.query.req!r}."
    if report.span.count:
        return "Its steps hold no rows."
    if report.query.steps != StepRange():
        return f"The run has no step in {report.query.steps}."
    return "The tap was armed, but the server has run no request."


def _started(run: Run) -> str:
    return f" · {datetime.fromtimestamp(run.started, UTC):%Y-%m-%d %H:%M:%S} UTC" if 0 < run.started < 1e11 else ""


def _section_of(finding: Finding) -> str:
    if finding.kind.startswith("pair_"):
        return "pairs"
    return "ranks" if finding.kind.startswith(("rank_", "missing_", "ragged_", "unusable_")) else "events"


def _pair_line(pair: PairStep) -> str:
    other = pair.other_req + ("" if pair.other_step == pair.step else f" (step {pair.other_step})")
    result = f"first differs at {pair.first_diff}" if pair.first_diff else "identical"
    return f"step {pair.step} position {pair.pos}  {other} / {pair.req}: {result} ({pair.differing}/{pair.compared})"
