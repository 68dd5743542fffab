"""`tapreport probe`: twins, then their tokens again as a prefill."""

import json
import secrets
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tapreport.analyze.checks.formats import CheckedFormat
from tapreport.analyze.checks.query import Query
from tapreport.analyze.checks.run import build_report
from tapreport.analyze.diff.align import Alignment
from tapreport.analyze.diff.comparison import RunComparison
from tapreport.analyze.diff.judge import Diff
from tapreport.analyze.diff.summary import diff_result
from tapreport.analyze.reader.tokenizer import find_decoder
from tapreport.analyze.result.errors import InputError
from tapreport.analyze.result.finding import Finding, Verdict, by_severity
from tapreport.analyze.result.phrases import shortened
from tapreport.analyze.result.result import Result
from tapreport.tap.format.records import DUMP_MARK

from .server import Completion, Server
from .watch import Watch

_UNPAIRED = "rejected drafts, or rows that the replays did not record"
_LIMIT = "A fault that decode and prefill share does not show here."


def run_probe(
    server: Server,
    folder: Path,
    prompt: str | list[int],
    tokens: int,
    model: str | None,
    formats: Sequence[CheckedFormat],
) -> Result:
    served = server.first_model()
    watch, model, name = Watch(folder, server.url, formats), model or served, f"{DUMP_MARK}-{secrets.token_hex(4)}"
    completions = server.complete(model, f"{name}-twin", [prompt, prompt], tokens)  # type: ignore[arg-type]
    decode = watch.wait_for(f"{name}-twin", 2, "decode")
    prefills = _prefills(completions, decode.header.settings.get("rows"))
    for number, fed in enumerate(prefills):
        server.complete(model, f"{name}-replay{number}", [fed], 1)
    prefill = watch.wait_for(f"{name}-replay", len(prefills), "prefill")

    steps = replace(decode.source.steps, last=int(decode.rows["step"].max()))
    twins = build_report(folder, Query(steps, f"{name}-twin", decode.run.id), formats)
    comparison = RunComparison.of(Alignment.of(prefill, decode, among=decode.rows["decode"]))
    result = Diff.of(comparison, "decode_mismatch", find_decoder(decode.header, None), _UNPAIRED)
    replay = diff_result(result.with_findings([_with_next(result, finding) for finding in result.findings]))
    return _joined(name, folder, completions, replace(twins, required=("pairs",)), replay)


def _joined(name: str, folder: Path, completions: list[Completion], twins: Result, replay: Result) -> Result:
    # The earliest fault first. Within a step the twins' is, as their checks also see inputs and the cache.
    findings = by_severity(sorted([*twins.findings, *replay.findings], key=lambda finding: finding.step or 0))
    rows, *rest = replay.checks
    checks = [check for check in twins.checks if check.name not in ("steps", "requests")]
    checks += [replace(rows, name="replay"), *(check for check in rest if check.name != "runs")]
    pair, against_prefill = (each.verdict.name.lower() for each in (twins, replay))
    outputs = (
        json.dumps(each.text, ensure_ascii=False) if each.text else " ".join(map(str, each.tokens))
        for each in completions
    )
    shown = zip(("output", "other output"), dict.fromkeys(outputs), strict=False)
    return Result(
        findings,
        checks,
        required=("pairs", "replay"),
        if_clean="the twins agree, and decode matches prefill",
        if_unchecked="too little was recorded to compare",
        remarks=[_LIMIT] if twins.verdict is replay.verdict is Verdict.CLEAN else [],
        next_if_clean=shlex.join(["tapreport", "reference", str(folder), "--req", f"{name}-twin"]),
        facts={"pair": pair, "decode against prefill": against_prefill}
        | {label: shortened(text, 400) for label, text in shown},
        fields={"pair": pair, "decode_against_prefill": against_prefill, "req": name, "completions": completions},
    )


def _prefills(completions: list[Completion], rows: object) -> list[list[int]]:
    """A prefill records only its last `rows` rows, so prefills of several lengths cover what was decoded."""
    if rows == 0:
        raise InputError("the server has VLLM_TAP_ROWS=0, so it records no row of a prefill to compare with")
    prefills = []
    for each in completions:
        fed = each.prompt + each.tokens[:-1]
        ends = range(len(fed), len(each.prompt), -(rows if isinstance(rows, int) else len(fed)))
        prefills += [fed[:end] for end in ends or [len(fed)] if fed[:end] not in prefills]
    return prefills


def _with_next(result: Diff, finding: Finding) -> Finding:
    if finding.kind != "decode_mismatch":
        return finding
    decode, prefill = result.bad, result.good
    if decode.header.level != "deep":
        return replace(finding, next="restart the server with VLLM_TAP=deep, and probe again to see inside the layer")
    steps = finding.step or 0, finding.evidence["other_step"]
    dumps = [side.dumps.get((step, finding.rank or 0)) for side, step in zip((decode, prefill), steps, strict=True)]
    flags = ["--pos", str(finding.pos), "--req", str(finding.req), "--req", str(finding.other_req)]
    return replace(finding, next=shlex.join(["tapreport", "compare", *map(str, dumps), *flags]) if all(dumps) else None)
