"""A result as text: the verdict, the place, the evidence and the next command, then the rest."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from itertools import islice

from tapreport.analyze.result.finding import Finding, Verdict
from tapreport.analyze.result.kinds import SECTIONS, section_of
from tapreport.analyze.result.phrases import count, shortened
from tapreport.analyze.result.result import Result
from tapreport.analyze.result.verbosity import ALL, Verbosity

from .folding import Fold, Folds
from .request_facts import lead_place
from .terminal import SCREEN_COLUMNS, SCREEN_ROWS, LineCounter, Terminal
from .text_tokens import TokenSection

_MOST_CONSEQUENCES = 3
_LONGEST_MESSAGE = 900
_NAME_WIDTH = 12


def write_text(result: Result) -> None:
    text = _Text(result)
    text.write(Terminal(), next(filter(text.fits_screen, result.verbosities[:-1]), result.verbosities[-1]))


class _Text:
    def __init__(self, result: Result) -> None:
        self._result, self._root = result, result.first_fault
        self._tokens = TokenSection(result.timelines, self._root) if result.sections and result.timelines else None

    def fits_screen(self, verbosity: Verbosity) -> bool:
        self.write(counter := LineCounter(SCREEN_COLUMNS), verbosity, extra_lines=False)
        return counter.rows <= SCREEN_ROWS

    def write(self, out: Terminal, verbosity: Verbosity, extra_lines: bool = True) -> None:
        result = self._result
        for table in (table for table in result.tables if table.above_verdict):
            out.table(table)
            out.line()
        self._verdict(out, verbosity)
        self._facts(out, verbosity)
        for table in (table for table in result.tables if not table.above_verdict):
            out.line()
            out.table(table)
        if result.sections is None:
            self._findings(out, None, verbosity)
        for section, lines in (result.sections or {}).items():
            self._section(out, section, verbosity)
            for line in lines if extra_lines else ():
                out.line("  ", line)
        self._leads(out, verbosity)
        if self._tokens:
            self._tokens.write(out, verbosity)
        self._coverage(out, verbosity)

    def _verdict(self, out: Terminal, verbosity: Verbosity) -> None:
        result = self._result
        if cause := result.cause:
            out.verdict(result.verdict, _cut(result.headline, verbosity, 1), cause.place)
            out.sentences(shortened(cause.message, _LONGEST_MESSAGE) if verbosity.cuts_lines else cause.message)
            if cause.when:
                out.line("  time: ", cause.when)
        else:
            out.verdict(result.verdict, result.headline, result.clean_place if result.verdict is Verdict.CLEAN else "")
        if self._root and result.sections:
            following, rest = self._consequences
            for finding in following:
                out.line("  then: ", _cut(finding.title, verbosity, 1), "    ", (finding.place, "dim"))
            if rest:
                out.line(f"  {count(rest, 'more fault')} below.")
        for remark in result.remarks:
            out.line("  ", remark)
        if result.next:
            out.line("  next: ", (result.next, "cyan"))

    @cached_property
    def _consequences(self) -> tuple[list[Finding], int]:
        """The next few kinds of fault in the first fault's requests, and how many faults are left."""
        assert self._root
        involved, following, rest = {self._root.req, self._root.other_req} - {None}, {self._root.title: self._root}, 0
        for finding in islice(self._result.findings, 1, None):
            if finding.severity != "fault":
                break
            fresh = finding.title not in following and len(following) <= _MOST_CONSEQUENCES
            if fresh and involved & {finding.req, finding.other_req}:
                following[finding.title] = finding
            else:
                rest += 1
        return list(following.values())[1:], rest

    def _facts(self, out: Terminal, verbosity: Verbosity) -> None:
        result = self._result
        if result.facts:
            out.line()
        width = max(map(len, result.facts), default=0)
        for label, text in result.facts.items():
            out.line((label.ljust(width), "bold"), "  ", _cut(text, verbosity, 1))
        for detail in result.details if verbosity.details else ():
            out.line(("  " + detail, "dim"))
        for run, summary in islice(result.other_runs.items(), verbosity.other_runs):
            out.line(f"  not read: --run {run}  ", (_cut(summary, verbosity, 1), "dim"))
        if (hidden := len(result.other_runs) - verbosity.other_runs) > 0:
            out.line(f"  not read: {count(hidden, 'more run')}, which --json lists")

    def _section(self, out: Terminal, section: str, verbosity: Verbosity) -> None:
        out.heading(section)
        if not self._findings(out, section, verbosity):
            ran = {check.name if check.name in SECTIONS else "events" for check in self._result.checks if check.ran}
            out.line("  nothing found" if section in ran else "  not checked")

    def _findings(self, out: Terminal, section: str | None, verbosity: Verbosity) -> int:
        """Lists a section's findings, or with None, all but the cause. Returns how many it listed."""
        entries, hidden = self._entries(section, verbosity)
        shown, by_kind = 0, Counter[str]()
        for shown, entry in enumerate(entries, 1):
            if section is None and shown == 1:
                out.heading("also")
            finding = entry.first
            by_kind[finding.kind] += 1
            severity = f"{finding.severity:5}", "red" if finding.severity == "fault" else "yellow"
            out.line("  ", severity, f"  {_cut(finding.title, verbosity, 1)}    ", (finding.place_and_time, "dim"))
            explained = shown <= verbosity.explained and by_kind[finding.kind] <= verbosity.explained_per_kind
            if explained and finding != self._root:
                out.line(" " * 9, _cut(finding.message, verbosity, 3))
            if entry.repeats:
                out.line(" " * 9, f"{entry.repeats}.")
        if hidden:
            flags = "--steps, --req and --json list" if section else "--json lists"
            out.line(f"  {count(hidden, 'more finding')}: {flags} them all")
        if max(by_kind.values(), default=0) > verbosity.explained_per_kind:
            out.line((f"  --json has the details of all {shown + bool(self._result.cause):,} findings.", "dim"))
        return shown

    def _entries(self, section: str | None, verbosity: Verbosity) -> tuple[Iterable[Fold], int]:
        """The folds to list, and how many findings that leaves out."""
        if verbosity.findings == ALL:
            return (Fold.of(finding) for own, finding in self._by_section() if own == section), 0
        folds, hidden = self._folds[section].shown, self._folds[section].hidden
        return folds[: verbosity.findings], hidden + sum(each.times for each in folds[verbosity.findings :])

    def _by_section(self) -> Iterator[tuple[str | None, Finding]]:
        result = self._result
        if result.sections is None:
            return ((None, finding) for finding in result.findings if finding != result.cause)
        return ((section_of(finding.kind), finding) for finding in result.findings)

    @cached_property
    def _folds(self) -> dict[str | None, Folds]:
        folds: dict[str | None, Folds] = defaultdict(partial(Folds, self._result.verbosities[0].findings))
        for section, finding in self._by_section():
            folds[section].add(finding)
        return folds

    def _leads(self, out: Terminal, verbosity: Verbosity) -> None:
        if self._lead_count:
            out.heading("leads  (worth a look, and no faults)")
        for lead in islice(self._result.leads(), verbosity.findings):
            out.line("  ", (_cut(lead.req, verbosity, 1), "bold"), "    ", (lead_place(lead), "dim"))
            out.line("    ", lead.message)
        if (hidden := self._lead_count - verbosity.findings) > 0:
            out.line(f"  {count(hidden, 'more lead')}: --json lists them all")

    @cached_property
    def _lead_count(self) -> int:
        return sum(1 for _ in self._result.leads())

    def _coverage(self, out: Terminal, verbosity: Verbosity) -> None:
        result = self._result
        width = max([_NAME_WIDTH, *(len(check.name) for check in result.checks)])
        ran, spots = ([check for check in result.checks if check.ran == wanted] for wanted in (True, False))
        out.heading("checked")
        if ran and verbosity.coverage:
            for check in ran:
                out.line(f"  {check.name:{width}} {check.detail}")
        else:
            out.line("  ", "rows of " * bool(ran), " · ".join(f"{c.name} {c.rows:,}" for c in ran) or "nothing")
        if spots or result.limit:
            out.heading("not checked")
        for check in spots[: verbosity.blind_spots]:
            out.line(f"  {check.name:{width}} {_cut(check.reason or '', verbosity, 2)}")
        if hidden := spots[verbosity.blind_spots :]:
            names = ", ".join(dict.fromkeys(check.name for check in hidden))
            out.line(f"  {f'{len(hidden)} more':{width}} {names}: --json says why")
        if result.limit:
            out.line(f"  {'limit':{width}} {result.limit}")


def _cut(text: str, verbosity: Verbosity, rows: int) -> str:
    return shortened(text, rows * SCREEN_COLUMNS - 20) if verbosity.cuts_lines else text
