"""The report as text: the verdict, the place, the evidence and the next command, then the sections."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import islice

from ...tap.steps import StepRange
from ..findings import Finding, Verdict
from ..phrases import count, ranks_named, steps_named
from ..report import Report
from ..runs import Run
from ..scratch import PairStep, Timeline
from .terminal import Terminal, place_of

_SECTION_CHECKS = {"pairs": ("pairs",), "events": ("counters", "nonfinite", "sampler", "events"), "ranks": ("ranks",)}
# Without --steps or --req, a long run is abridged to this much.
_MOST_FINDINGS = 12
_MOST_REQUESTS = 12
_MOST_TOKENS = 12
_MOST_CONSEQUENCES = 3
_LIMIT = "a fault that hits every rank and every twin alike, and stays finite, cannot be seen in one run"


@dataclass
class _Repeats:
    first: Finding
    last: Finding
    times: int = 1


def write_report_text(report: Report) -> None:
    out = Terminal()
    root = next(report.findings()) if report.verdict is Verdict.FAULT else None
    whole = bool(report.query.req) or report.query.steps != StepRange()
    _verdict(out, report, root)
    _runs(out, report)
    for section in _SECTION_CHECKS:
        out.heading(section)
        _section(out, report, section, root, whole)
    out.heading("tokens  (step:position>token)")
    _tokens(out, report, root, whole)
    _coverage(out, report)


def _verdict(out: Terminal, report: Report, root: Finding | None) -> None:
    if root:
        out.verdict(Verdict.FAULT, root.title, place_of(root))
        out.sentences(root.message)
        _consequences(out, report, root)
        if root.next:
            out.line("  next: ", (root.next, "cyan"))
    elif report.verdict is Verdict.CLEAN:
        ran, notes = sum(check.ran for check in report.checks), sum(1 for _ in report.scratch.findings())
        title = f"{count(ran, 'check')} found no fault in {count(report.span.count, 'step')}"
        out.verdict(Verdict.CLEAN, title, count(notes, "note") if notes else "")
    elif gap := next(report.findings(lambda finding: finding.missing_evidence), None):
        out.verdict(Verdict.INCONCLUSIVE, f"no fault was found, but {gap.title}", place_of(gap))
        out.sentences(gap.message)
    else:
        out.verdict(Verdict.INCONCLUSIVE, "nothing to check")
        out.line("  ", _why_nothing(report))


def _why_nothing(report: Report) -> str:
    if report.span.count:
        return f"No request id contains {report.query.req!r}."
    if report.query.steps != StepRange():
        return f"The run has no step in {report.query.steps}."
    return "The tap was armed, but the server has run no request."


def _consequences(out: Terminal, report: Report, root: Finding) -> None:
    involved = {root.req, root.other_req} - {None}
    following = others = 0
    for finding in islice(report.scratch.findings(), 1, None):
        if finding.severity != "fault":
            break
        if not involved & {finding.req, finding.other_req}:
            others += 1
        elif (following := following + 1) <= _MOST_CONSEQUENCES:
            out.line("  then: ", finding.title, "    ", (place_of(finding), "dim"))
    if rest := others + max(0, following - _MOST_CONSEQUENCES):
        out.line(f"  {count(rest, 'more fault')} below.")


def _runs(out: Terminal, report: Report) -> None:
    if (run := report.run) is None:
        return
    span = report.span
    read = steps_named(span.first, span.last) if span.first is not None and span.last is not None else "no steps"
    out.line()
    out.line((f"run {run.id}", "bold"), f"  {_summary(run)} · {read}")
    for rank, header in run.glm53_headers.items():
        out.line((f"  rank {rank}: {json.dumps(header) if header else 'no header'}", "dim"))
    for other in reversed(report.other_runs):
        out.line(f"  not read: --run {other.id}  ", (f"{_summary(other)}{_started(other)}", "dim"))


def _summary(run: Run) -> str:
    header = run.header
    facts = [header.model, header.dtype, header.level, f"vLLM {header.versions.get('vllm')}"] if header else ["glm53"]
    return " · ".join([*facts, ranks_named(sorted(run.pieces))])


def _started(run: Run) -> str:
    return f" · {datetime.fromtimestamp(run.started, UTC):%Y-%m-%d %H:%M:%S} UTC" if 0 < run.started < 1e11 else ""


def _section_of(finding: Finding) -> str:
    if finding.kind.startswith("pair_"):
        return "pairs"
    return "ranks" if finding.kind.startswith(("rank_", "missing_", "ragged_", "unusable_")) else "events"


def _section(out: Terminal, report: Report, section: str, root: Finding | None, whole: bool) -> None:
    findings = report.findings(lambda finding: _section_of(finding) == section)
    entries, hidden = ((_Repeats(finding, finding) for finding in findings), 0) if whole else _fold(findings)
    shown = 0
    for entry in entries:
        finding, shown = entry.first, shown + 1
        style = "red" if finding.severity == "fault" else "yellow"
        out.line("  ", (f"{finding.severity:5}", style), f"  {finding.title}    ", (place_of(finding), "dim"))
        if finding != root:
            out.line(" " * 9, finding.message)
        if entry.times > 1:
            out.line(" " * 9, f"{count(entry.times - 1, 'more time')}, up to step {entry.last.step}.")
    if hidden:
        out.line(f"  {count(hidden, 'more finding')}: --steps, --req and --json list them all")
    if not shown:
        ran = any(check.ran for check in report.checks if check.name in _SECTION_CHECKS[section])
        out.line("  nothing found" if ran else "  not checked")
    if section == "pairs":
        for pair in report.scratch.pairs():
            out.line("  ", _pair_line(pair))


def _fold(findings: Iterable[Finding]) -> tuple[list[_Repeats], int]:
    folded: dict[object, _Repeats] = {}
    hidden = 0
    for finding in findings:
        key = finding.title, finding.severity, finding.req, finding.other_req, finding.rank
        if finding.req is not None and key in folded:
            folded[key].last = finding
            folded[key].times += 1
        elif len(folded) < _MOST_FINDINGS:
            folded[key if finding.req is not None else len(folded)] = _Repeats(finding, finding)
        else:
            hidden += 1
    return list(folded.values()), hidden


def _pair_line(pair: PairStep) -> str:
    other = pair.other_req + ("" if pair.other_step == pair.step else f" (step {pair.other_step})")
    result = f"first differs at {pair.first_diff}" if pair.first_diff else "identical"
    return f"step {pair.step} position {pair.pos}  {other} / {pair.req}: {result} ({pair.differing}/{pair.compared})"


def _tokens(out: Terminal, report: Report, root: Finding | None, whole: bool) -> None:
    involved = [req for req in (root.other_req, root.req) if req] if root else []
    rest = (req for req in report.scratch.requests(report.query.req) if req not in involved)
    shown = 0
    for reqs in (dict.fromkeys(involved), islice(rest, None if whole else _MOST_REQUESTS - len(involved))):
        for req in reqs:
            shown += 1
            _timeline(out, report, report.scratch.timeline(req), root.step if root else None, whole)
    if hidden := sum(1 for _ in rest):
        out.line(f"  {count(hidden, 'more request')}: choose with --req")
    if not shown:
        out.line("  none")


def _timeline(out: Terminal, report: Report, timeline: Timeline, focus: int | None, whole: bool) -> None:
    tokens, start, end = timeline.tokens, 0, len(timeline.tokens)
    if not whole and len(tokens) > _MOST_TOKENS:
        at = sum(token.step < focus for token in tokens) if focus else 0
        start = max(0, min(at - _MOST_TOKENS // 3, len(tokens) - _MOST_TOKENS))
        end = start + _MOST_TOKENS
    cells = [f"{token.step}:{token.pos}>{token.token}" for token in tokens[start:end]]
    cells = [f"({start:,} before)"] * bool(start) + cells + [f"({len(tokens) - end:,} more)"] * (end < len(tokens))
    out.line("  ", (timeline.req, "bold"), "  ", " ".join(cells) or "no token yet")
    if report.decode:
        for label, ids in (("prompt", timeline.prompt), ("output", [token.token for token in tokens])):
            if ids:
                text = report.decode(ids)
                text = text if whole or len(text) <= 200 else f"{text[:100]}…{text[-100:]}"
                out.line(f"    {label}: ", json.dumps(text, ensure_ascii=False))


def _coverage(out: Terminal, report: Report) -> None:
    for heading, ran in (("checked", True), ("not checked", False)):
        out.heading(heading)
        checks = [check for check in report.checks if check.ran is ran]
        for check in checks:
            out.line(f"  {check.name:12} {check.detail or check.reason}")
        if ran and not checks:
            out.line("  nothing")
    out.line(f"  {'limit':12} {_LIMIT}")
