"""A comparison of two dumps as text."""

from ..compare.judge import CAVEAT, Comparison
from ..findings import Verdict
from .terminal import Terminal, place_of


def write_comparison_text(comparison: Comparison) -> None:
    out = Terminal()
    if first := next(iter(comparison.findings), None):
        out.verdict(comparison.verdict, first.title, place_of(first))
        out.sentences(first.message)
        if first.next:
            out.line("  next: ", (first.next, "cyan"))
    else:
        title = f"{len(comparison.checkpoints)} checkpoints agree within {_bound(comparison)}"
        out.verdict(Verdict.CLEAN, title, f"position {comparison.rows[0]['pos']}")
    out.line("  ", CAVEAT)
    out.line()
    for label, row in zip("AB", comparison.rows, strict=True):
        out.line(f"row {label}  ", " · ".join(f"{name} {value}" for name, value in row.items() if value is not None))
    if comparison.checkpoints:
        _table(out, comparison, first.checkpoint if first else None)
    if comparison.not_compared:
        out.heading("not compared")
        for skipped in comparison.not_compared:
            out.line(f"  {skipped.what}: {skipped.why}")


def _bound(comparison: Comparison) -> str:
    return "the noise" if comparison.rel is None else f"{comparison.rel:g}"


def _table(out: Terminal, comparison: Comparison, first_bad: str | None) -> None:
    width = max(10, *(len(measure.checkpoint) for measure in comparison.checkpoints))
    floor = f"  {'floor':>10}" if comparison.rel is None else ""
    out.heading(f"{'checkpoint':{width}}  {'max abs':>10}  {'rel error':>10}  {'cosine':>10}  {'max |B|':>10}{floor}")
    for measure in comparison.checkpoints:
        if measure.integer:
            figures = f"{measure.differing} of {measure.elements} entries differ"
        else:
            figures = f"{measure.max_abs:10.3g}  {measure.rel:10.3g}  {measure.cosine:10.6f}  {measure.peak:10.3g}"
            figures += "" if measure.noise is None else f"  {measure.noise:10.3g}"
            figures += f"  {measure.nonfinite} non-finite" if measure.nonfinite else ""
        mark = f"  <- first above {_bound(comparison)}" if measure.checkpoint == first_bad else ""
        out.line(f"{measure.checkpoint:{width}}  ", (figures, "red" if measure.above else ""), (mark, "bold red"))
