"""`tapreport probe`: twins, then their tokens again as a prefill."""

import secrets
import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from ...tap.rows import DUMP_MARK
from ..diff.align import Alignment
from ..diff.comparison import Comparison
from ..diff.result import Diff
from ..errors import InputError
from ..findings import Coverage, Finding, Verdict
from ..report import Query, Report, build_report
from ..tokenizer import find_decoder
from .server import Completion, Server
from .watch import Watch

_UNPAIRED = "rejected drafts, or rows that the replays did not record"


@dataclass(frozen=True)
class Probe:
    name: str  # in the id of each of its requests
    completions: list[Completion]
    twins: Report
    replay: Diff

    @property
    def twins_verdict(self) -> Verdict:
        compared = any(check.name == "pairs" and check.ran for check in self.twins.checks)
        return self.twins.verdict if compared or self.twins.verdict is Verdict.FAULT else Verdict.INCONCLUSIVE

    @property
    def verdict(self) -> Verdict:
        verdicts = self.twins_verdict, self.replay.verdict
        return Verdict.FAULT if Verdict.FAULT in verdicts else max(verdicts)

    @property
    def findings(self) -> list[Finding]:
        """The earliest fault first. Within a step the twins' is, as their checks also see inputs and the cache."""
        every = [*self.twins.findings(), *self.replay.findings]
        return sorted(every, key=lambda each: (each.severity != "fault", not each.missing_evidence, each.step or 0))

    @property
    def checks(self) -> list[Coverage]:
        twins = [check for check in self.twins.checks if check.name not in ("steps", "requests")]
        rows, *rest = self.replay.checks
        return [*twins, replace(rows, name="replay"), *(check for check in rest if check.name != "runs")]


def run_probe(server: Server, folder: Path, prompt: str | list[int], tokens: int, model: str | None) -> Probe:
    served = server.first_model()
    watch, model, name = Watch(folder, server.url), model or served, f"{DUMP_MARK}-{secrets.token_hex(4)}"
    completions = server.complete(model, f"{name}-twin", [prompt, prompt], tokens)  # type: ignore[arg-type]
    decode = watch.wait_for(f"{name}-twin", 2, "decode")
    replays = _replays(completions, decode.header.settings.get("rows"))
    for number, replay in enumerate(replays):
        server.complete(model, f"{name}-replay{number}", [replay], 1)
    prefill = watch.wait_for(f"{name}-replay", len(replays), "prefill")

    steps = replace(decode.source.steps, last=int(decode.rows["step"].max()))
    twins = build_report(folder, Query(steps, f"{name}-twin", decode.run.id))
    comparison = Comparison.of(Alignment.of(prefill, decode, among=decode.rows["decode"]))
    result = Diff.of(comparison, "decode_mismatch", find_decoder(decode.header, None), _UNPAIRED)
    return Probe(name, completions, twins, result.with_findings([_with_next(result, f) for f in result.findings]))


def _replays(completions: list[Completion], rows: object) -> list[list[int]]:
    """A prefill records only its last `rows` rows, so prefills of several lengths cover what was decoded."""
    if rows == 0:
        raise InputError("the server has VLLM_TAP_ROWS=0, so it records no row of a prefill to compare with")
    replays = []
    for each in completions:
        fed = each.prompt + each.tokens[:-1]
        ends = range(len(fed), len(each.prompt), -(rows if isinstance(rows, int) else len(fed)))
        replays += [fed[:end] for end in ends or [len(fed)] if fed[:end] not in replays]
    return replays


def _with_next(result: Diff, finding: Finding) -> Finding:
    if finding.kind != "decode_mismatch":
        return finding
    decode, prefill = result.comparison.pairs.bad, result.comparison.pairs.good
    if decode.header.level != "deep":
        return replace(finding, next="restart the server with VLLM_TAP=deep, and probe again to see inside the layer")
    steps = finding.step or 0, finding.evidence["other_step"]
    dumps = [side.dumps.get((step, finding.rank or 0)) for side, step in zip((decode, prefill), steps, strict=True)]
    flags = ["--pos", str(finding.pos), "--req", str(finding.req), "--req", str(finding.other_req)]
    return replace(finding, next=shlex.join(["tapreport", "compare", *map(str, dumps), *flags]) if all(dumps) else None)
