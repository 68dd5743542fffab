"""One strict JSON object on stdout, written as its lists are read."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import orjson

from ..findings import Verdict

if TYPE_CHECKING:
    from ..report import Report
    from ..runs import Run


def write_json(verdict: Verdict, **fields: Any) -> None:
    """NaN and infinity become null."""
    write = sys.stdout.buffer.write
    write(b'{"verdict":' + orjson.dumps(verdict.name.lower()))
    for name, value in fields.items():
        write(b",\n" + orjson.dumps(name) + b":")
        if isinstance(value, Iterator | list):
            write(b"[")
            for number, item in enumerate(value):
                write((b",\n" if number else b"\n") + orjson.dumps(item))
            write(b"]")
        else:
            write(orjson.dumps(value))
    write(b"}\n")
    sys.stdout.buffer.flush()


def write_report_json(report: "Report") -> None:
    def text(tokens: list[int] | None) -> str | None:
        return report.decode(tokens) if report.decode and tokens is not None else None

    timelines = (
        {**vars(line), "prompt_text": text(line.prompt), "text": text([token.token for token in line.tokens])}
        for line in report.timelines()
    )
    write_json(
        report.verdict,
        findings=report.findings(),
        checks=report.checks,
        run=report.run and _describe(report.run),
        other_runs=[_describe(run) for run in report.other_runs],
        steps=report.span,
        pairs=report.scratch.pairs() if report.query.all_pairs else None,
        tokens=timelines,
    )


def _describe(run: "Run") -> dict[str, Any]:
    facts = {"id": run.id, "started": run.started or None, "ranks": sorted(run.pieces)}
    if (header := run.header) is None:
        return facts | {"format": "glm53", "headers": list(run.glm53_headers.values())}
    kept = ("level", "model", "dtype", "device", "sizes", "versions", "engine", "settings")
    return facts | {"format": "tapreport"} | {name: getattr(header, name) for name in kept}
