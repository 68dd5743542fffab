"""A diff as text, JSON and a page. `diff`, `reference` and `probe` share these."""

import json
from pathlib import Path
from typing import Any

from ..conventions import verdict_as_exit_code
from ..diff.recording import Recording
from ..diff.result import Diff
from ..findings import Coverage, Finding, Verdict
from ..phrases import count, shortened
from ..reference.judge import Prompt
from .diff_page import describe, page_of
from .folding import fold
from .json_out import write_json
from .page import Page, write_page
from .terminal import Terminal, place_of

_MOST_FINDINGS = 8
_MOST_PROMPTS = 4
_LONGEST_PROMPT = 2000
_NOTHING_TO_REPLAY = (
    "the run has no row to replay: none was recorded or chosen, or all have an adapter, media or lost tokens"
)


def write_diff(result: Diff, html: Path | None, as_json: bool, prompts: list[Prompt] | None = None) -> None:
    """Ends the command with the verdict's exit code."""
    if html:
        write_page(html, page_of(result))
    pairs = result.comparison.pairs
    with verdict_as_exit_code(result.verdict):
        if as_json:
            extra = {} if prompts is None else {"prompts": prompts}
            runs = {"good": _facts(pairs.good), "bad": _facts(pairs.bad)}
            write_json(
                result.verdict,
                findings=result.findings,
                checks=result.checks,
                settings=result.settings,
                **runs,
                **extra,
            )
            return
        out = Terminal()
        write_verdict(out, result.verdict, result.headline, result.cause)
        if prompts and result.verdict is Verdict.CLEAN:
            _prompts(out, prompts)
        out.line()
        for side in (pairs.bad, pairs.good):
            out.line((f"{side.label:14}", "bold"), describe(side))
        if result.settings:
            out.heading(f"settings that differ  ({pairs.good.label} -> {pairs.bad.label})")
        for setting in result.settings:
            out.line(f"  {setting.name}: {setting.good} -> {setting.bad}")
        write_findings(out, [finding for finding in result.findings if finding is not result.cause])
        write_checks(out, result.checks)


def write_nothing_to_replay(html: Path | None, as_json: bool) -> None:
    checks = [Coverage("rows", False, reason=_NOTHING_TO_REPLAY)]
    if html:
        write_page(html, Page(Verdict.INCONCLUSIVE, _NOTHING_TO_REPLAY, [], checks))
    with verdict_as_exit_code(Verdict.INCONCLUSIVE):
        if as_json:
            write_json(Verdict.INCONCLUSIVE, findings=[], checks=checks)
        else:
            Terminal().verdict(Verdict.INCONCLUSIVE, _NOTHING_TO_REPLAY)


def write_verdict(out: Terminal, verdict: Verdict, headline: str, cause: Finding | None) -> None:
    out.verdict(verdict, headline, place_of(cause) if cause else "")
    if cause:
        out.sentences(cause.message)
        if cause.next:
            out.line("  next: ", (cause.next, "cyan"))


def write_findings(out: Terminal, findings: list[Finding]) -> None:
    folds, hidden = fold(findings, _MOST_FINDINGS)
    if folds:
        out.heading("also")
    for each in folds:
        finding = each.first
        style = "red" if finding.severity == "fault" else "yellow"
        out.line("  ", (f"{finding.severity:5}", style), f"  {finding.title}    ", (place_of(finding), "dim"))
        out.line(" " * 9, finding.message, f" ({each.repeats})" if each.repeats else "")
    if hidden:
        out.line(f"  {count(hidden, 'more finding')}: --json lists them all")


def write_checks(out: Terminal, checks: list[Coverage]) -> None:
    for heading, ran in (("checked", True), ("not checked", False)):
        if own := [check for check in checks if check.ran is ran]:
            out.heading(heading)
        for check in own:
            out.line(f"  {check.name:12} {check.detail or check.reason}")


def _prompts(out: Terminal, prompts: list[Prompt]) -> None:
    out.line("  Within rounding, the engine computes what the model does. If the output is wrong, look at the prompt.")
    distinct = list({tuple(prompt.tokens): prompt for prompt in reversed(prompts)}.values())[::-1]
    for prompt in distinct[:_MOST_PROMPTS]:
        out.heading(prompt.req)
        for label, text, ids in (("prompt", prompt.text, prompt.tokens), ("output", prompt.output_text, prompt.output)):
            shown = " ".join(map(str, ids)) if text is None else json.dumps(text, ensure_ascii=False)
            out.line(f"  {label}: ", shortened(shown, _LONGEST_PROMPT) if len(distinct) > 1 else shown)
    if len(distinct) > _MOST_PROMPTS:
        out.line(f"  {count(len(distinct) - _MOST_PROMPTS, 'more prompt')}: choose with --req, or see --json")


def _facts(recording: Recording) -> dict[str, Any]:
    header, kept = recording.header, ("level", "model", "dtype", "device", "sizes", "versions", "engine")
    return {"id": recording.run.id, "ranks": sorted(recording.run.pieces)} | {k: getattr(header, k) for k in kept}
