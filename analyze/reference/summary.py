"""A check against the reference as a `Result`."""

import json
from dataclasses import replace

from tapreport.analyze.diff.judge import Diff
from tapreport.analyze.diff.summary import diff_result
from tapreport.analyze.result.finding import Coverage, Verdict
from tapreport.analyze.result.phrases import count, shortened
from tapreport.analyze.result.result import Result, Table

from .judge import Prompt

_MOST_PROMPTS = 4
_LONGEST_PROMPT = 2000
_ADVICE = "Within rounding, the engine computes what the model does. If the output is wrong, look at the prompt."
_NOTHING = (
    "the run has no row to replay: none was chosen, none was kept, as at `guard`, or all have an adapter, media or "
    "lost tokens"
)


def reference_result(outcome: tuple[Diff, list[Prompt]] | None, with_heat: bool) -> Result:
    if outcome is None:
        return Result([], [Coverage("rows", False, reason=_NOTHING)], if_unchecked=_NOTHING)
    result, prompts = diff_result(outcome[0], with_heat), outcome[1]
    result = replace(result, fields={**result.fields, "prompts": prompts})
    if not prompts or result.verdict is not Verdict.CLEAN:
        return result
    distinct = list({tuple(prompt.tokens): prompt for prompt in reversed(prompts)}.values())[::-1]
    tables = [_table(prompt, cut=len(distinct) > 1) for prompt in distinct[:_MOST_PROMPTS]]
    if (hidden := len(distinct) - _MOST_PROMPTS) > 0:
        tables.append(Table("", [[f"{count(hidden, 'more prompt')}: choose with --req, or see --json"]]))
    return replace(result, remarks=[_ADVICE], tables=[*tables, *result.tables])


def _table(prompt: Prompt, cut: bool) -> Table:
    rows = []
    for label, text, ids in (("prompt", prompt.text, prompt.tokens), ("output", prompt.output_text, prompt.output)):
        shown = " ".join(map(str, ids)) if text is None else json.dumps(text, ensure_ascii=False)
        rows.append([f"{label}: {shortened(shown, _LONGEST_PROMPT) if cut else shown}"])
    return Table(prompt.req, rows)
