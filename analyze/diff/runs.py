"""`tapreport diff`: one run against another."""

from dataclasses import replace

from tapreport.analyze.reader.tokenizer import find_decoder
from tapreport.analyze.result.errors import InputError
from tapreport.analyze.result.finding import Coverage, Finding
from tapreport.analyze.result.phrases import count
from tapreport.analyze.result.weight_findings import weights_finding

from .adapters import adapter_notes, match_adapters
from .align import Alignment
from .comparison import RunComparison
from .judge import Diff
from .logprobs import temperature_findings
from .parts import aligned_parts
from .prompts import Prompts
from .recording import Recording, Source, recording_with_request
from .weights import diff_weights

_UNPAIRED = "the good run has no row with their prefix: the outputs differ, or VLLM_TAP_ROWS or a cache hit left it out"
_SETTLED = ("quantised", "unexplained", "run_mismatch")  # the last, where it is a note


def diff_runs(
    good_source: Source, bad_source: Source, tokenizer: str | None = None, max_logprob_diff: float | None = None
) -> Diff:
    good, bad = Recording(good_source, "the good run"), recording_with_request(bad_source, "the bad run")
    if good.run.id == bad.run.id and good.other_runs and good_source.path.resolve() == bad_source.path.resolve():
        runs = ", ".join(run.id for run in [*good.other_runs, good.run])
        raise InputError(f"both sides are run {bad.run.id}: choose another with --good-run or --run. The runs: {runs}")
    match_adapters(good, bad)
    notes: dict[str, Finding] = {}

    def compared(pairs: Alignment) -> RunComparison:
        comparison = RunComparison.of(pairs)
        for note in (*temperature_findings(comparison), *adapter_notes(comparison)):
            if note.title not in notes or note.decides > notes[note.title].decides:
                notes[note.title] = note
        return comparison

    parts, decode = map(compared, aligned_parts(good, bad)), find_decoder(bad.header, tokenizer)
    result = Diff.of_parts(good, bad, parts, "run_mismatch", decode, _UNPAIRED)
    result = result.with_findings([*result.findings, *notes.values()])
    if max_logprob_diff is not None:
        result = _within(result, max_logprob_diff)
    return _with_weights(_with_prompts(result))


def _within(result: Diff, limit: float) -> Diff:
    """The user's limit settles what the tap leaves open. It excuses no fault, and no evidence that is missing."""
    logprobs = result.logprob_diff
    if over := logprobs.beyond(limit):
        return result.with_findings([*result.findings, *over])
    if not len(logprobs.sizes):
        note = Finding("logprob_mismatch", "note", "no logprob could be compared", f"{logprobs.coverage().reason}.")
        return result.with_findings([*result.findings, replace(note, missing_evidence=True)])
    settled = [replace(f, missing_evidence=False, victims=None) if f.kind in _SETTLED else f for f in result.findings]
    if settled == result.findings:
        return result
    caveat = f", as far as logprobs go: they differ by at most {logprobs.sizes.max():.2g}, within {limit:g}"
    return replace(result, caveat=caveat).with_findings(settled)


def _with_prompts(result: Diff) -> Diff:
    """Rows of a shared template say nothing of a request, so it is not clean unless some whole prompt was compared."""
    good, bad = result.good, result.bad
    sides = [Prompts.of(bad, good)] + ([] if bad.source.req else [Prompts.of(good, bad)])
    if not (lonely := [side for side in sides if side.alone]) or not result.checks[0].ran:
        return result
    decides = sides[0].alone == sides[0].total > 0 or bool(bad.source.req)
    notes = [side.note(decides and side is sides[0]) for side in lonely]
    caveat = f"{result.caveat}, but {' and '.join(side.summary for side in lonely)} had no partner"
    return replace(result, caveat=caveat).with_findings([*result.findings, *notes])


def _with_weights(result: Diff) -> Diff:
    """A note: a kernel may repack a weight, and only the rows say whether a change matters."""
    findings = list(result.findings)
    if (weights := diff_weights(result.good.run, result.bad.run)) is None:
        return replace(
            result, checks=[*result.checks, Coverage("weights", False, reason="a run has no record of them")]
        )
    sorts = {"differ": weights.differ, "are identical": weights.identical, "have the same norm": weights.same_norm}
    detail = ", ".join(f"{len(names):,} {what}" for what, names in sorts.items() if names)
    checks = [Coverage.of("weights", sum(map(len, sorts.values())), detail, "the runs share no weight")]
    if weights.not_compared and checks[0].ran:
        why = f"{count(len(weights.not_compared), 'weight')} that the runs name, pad or pack differently"
        checks.append(Coverage("weights", False, reason=why))
    if weights.differ:
        note = weights_finding(
            weights.differ, "weights_differ", "note", "the live weights differ", "They differ in {}."
        )
        if findings and findings[0].severity == "fault":
            said = note.message.replace("They", "The live weights", 1)
            findings[0] = replace(findings[0], message=f"{findings[0].message} {said}")
        findings.append(note)
    return replace(result, checks=[*result.checks, *checks]).with_findings(findings)
