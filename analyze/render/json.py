"""One strict JSON object on stdout, written as its lists are read."""

import sys
from collections.abc import Iterator

import orjson

from tapreport.analyze.result.result import Result


def write_json(result: Result) -> None:
    """NaN and infinity become null."""
    write = sys.stdout.buffer.write
    write(b'{"verdict":' + orjson.dumps(result.verdict.name.lower()))
    for name, value in {"findings": iter(result.findings), "checks": iter(result.checks), **result.fields}.items():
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
