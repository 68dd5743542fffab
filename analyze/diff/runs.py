"""`tapreport diff`: one run against another."""

from dataclasses import replace

from tapreport.analyze.reader.tokenizer import find_decoder
from tapreport.analyze.result.errors import InputError
from tapreport.analyze.result.finding import Coverage
from tapreport.analyze.result.phrases import count
from tapreport.analyze.result.weight_findings import weights_finding

from .align import Alignment
from .comparison import RunComparison
from .judge import Diff
from .recording import Recording, Source
from .weights import diff_weights

_UNPAIRED = "the good run has no row with their prefix: the outputs differ, or VLLM_TAP_ROWS or a cache hit left it out"


def diff_runs(good_source: Source, bad_source: Source, tokenizer: str | None = None) -> Diff:
    good, bad = Recording(good_source, "the good run"), Recording(bad_source, "the bad run")
    if good.run.id == bad.run.id and good.other_runs and good_source.path.resolve() == bad_source.path.resolve():
        runs = ", ".join(run.id for run in [*good.other_runs, good.run])
        raise InputError(f"both sides are run {bad.run.id}: choose another with --good-run or --run. The runs: {runs}")
    comparison, decode = RunComparison.of(Alignment.of(good, bad)), find_decoder(bad.header, tokenizer)
    return _with_weights(Diff.of(comparison, "run_mismatch", decode, _UNPAIRED))


def _with_weights(result: Diff) -> Diff:
    """A note: a kernel may repack a weight, and only the rows say whether a change matters."""
    pairs, findings = result.comparison.pairs, list(result.findings)
    if (weights := diff_weights(pairs.good.run, pairs.bad.run)) is None:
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
