"""A probe as text and JSON."""

import json

from ..conventions import verdict_as_exit_code
from ..findings import Verdict
from ..phrases import shortened
from ..probe.experiment import Probe
from .diff_out import write_checks, write_findings, write_verdict
from .json_out import write_json
from .terminal import STYLES, Terminal

_LIMIT = "A fault that decode and prefill share does not show here."


def write_probe(probe: Probe, as_json: bool) -> None:
    """Ends the command with the verdict's exit code."""
    with verdict_as_exit_code(probe.verdict):
        (_json if as_json else _text)(probe)


def _json(probe: Probe) -> None:
    write_json(
        probe.verdict,
        findings=probe.findings,
        checks=probe.checks,
        pair=probe.twins_verdict.name.lower(),
        decode_against_prefill=probe.replay.verdict.name.lower(),
        req=probe.name,
        completions=probe.completions,
    )


def _text(probe: Probe) -> None:
    out, findings = Terminal(), probe.findings
    cause = next((each for each in findings if each.severity == "fault" or each.missing_evidence), None)
    if probe.verdict is Verdict.CLEAN:
        out.verdict(Verdict.CLEAN, "the twins agree, and decode matches prefill")
        folder = probe.replay.comparison.pairs.bad.source.path
        out.line("  ", _LIMIT)
        out.line("  next: ", (f"tapreport reference {folder} --req {probe.name}-twin", "cyan"))
    else:
        write_verdict(out, probe.verdict, cause.title if cause else "too little was recorded to compare", cause)
    out.line()
    for name, verdict in (("pair", probe.twins_verdict), ("decode against prefill", probe.replay.verdict)):
        out.line(f"{name:24}", (verdict.name.lower(), STYLES[verdict]))
    for shown in dict.fromkeys(
        json.dumps(each.text, ensure_ascii=False) if each.text else " ".join(map(str, each.tokens))
        for each in probe.completions
    ):
        out.line(f"{'output':24}", shortened(shown, 400))
    write_findings(out, [finding for finding in findings if finding is not cause])
    write_checks(out, probe.checks)
