"""`--redact`: a result that can go into a bug report.

It is built anew from what is known to be safe: numbers, the names of checkpoints and weights, and fixed words. No
sentence of the original is copied, except the coverage of the checks that are listed here, so whatever is added to a
result later is left out until it is listed too.
"""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from typing import Any

from .finding import Coverage, Finding
from .kinds import advice_for
from .phrases import count, percent, ranks_named, utc
from .result import Result
from .timelines import Lead
from .verbosity import FOLDED, ONE_SCREEN

_REMARK = "Redacted: no token, text, request id, path or host is shown. A request has the same alias throughout."
_LEFT_OUT = "--redact leaves out the details"
_KEY = os.urandom(16)  # so that an alias cannot be tested against a guessed id

_NAME = re.compile("[a-z_ ]{1,40}")  # of a kind or a check
_CHECKPOINT = re.compile(r"[\w.#@\[\]-]{1,200}")
_VERSION = re.compile(r"\d[\w.+]{0,40}")
_FIGURES = (
    "distance", "largest_distance", "noise", "bound", "moved", "exact", "rows", "differing", "compared", "lockstep",
    "other_step", "last_step", "steps", "seen_at_step", "tokens_part_at", "other_pos", "slot", "block", "values",
    "count", "lines", "host", "device", "seq_len", "zeroed", "valid", "planned", "weight_updates", "live", "period",
    "repeats", "length", "logprob", "usual",
)  # fmt: skip
_WORDS = (
    "argmax", "masked", "top_k", "top_p", "min_p", "moved_argmax", "processing", "seed", "prompt", "sample", "draft",
    "clean", "fault", "inconclusive", "off", "guard", "light", "ops", "deep", "float32", "float16", "bfloat16", "cpu",
    "cuda", "tapreport", "glm53",
)  # fmt: skip
_PACKAGES = ("vllm", "transformers", "torch", "triton", "tapreport")  # whose versions are kept
# The checks whose coverage is counts and fixed words.
_PLAIN_CHECKS = (
    "pairs", "twin_rows", "faint faults", "counters", "positions", "fed", "cache", "slots", "prefix", "state", "plan",
    "null block", "cache rows", "prefix rows", "nonfinite", "frozen", "sampler", "sampled tokens", "logprobs",
    "returned logprobs", "seeds", "ranks", "steps", "rows", "text", "unpaired", "adapters", "response", "fingerprints",
)  # fmt: skip
_TITLES = {
    "pair_split": "twins differ",
    "unexplained": "a difference is beyond rounding",
    "nonfinite": "first non-finite value",
    "frozen": "a checkpoint does not change",
    "kv_changed": "a cache row changed after it was written",
    "wrong_token_fed": "the model was fed the wrong token",
    "sampler": "a token is not one that its settings allow",
    "rank_checkpoint": "ranks differ",
    "run_mismatch": "the runs diverge",
    "reference_mismatch": "the engine diverges from the reference",
}


def alias(name: str, prefix: str = "request") -> str:
    digest = hashlib.blake2b(name.encode(errors="replace"), digest_size=8, key=_KEY).digest()
    return f"{prefix}-{''.join('bcdfghjkmnpqrstvwxz'[byte % 19] for byte in digest)}"


def redacted(result: Result) -> Result:
    """It has the same verdict."""
    leads = _Mapped(result.leads, _lead)
    fields = {
        name: _FIELDS[name](value) if name in _FIELDS and value else None for name, value in result.fields.items()
    }
    fields |= {name: [] for name in ("tokens", "other_runs", "matches") if name in fields and not fields[name]}
    runs = {name: run for name in ("run", "bad", "good") if (run := fields.get(name))}
    return Result(
        _Mapped(lambda: result.findings, redacted_finding),
        [_coverage(check) for check in result.checks],
        result.required,
        if_clean="no fault was found in what was checked",
        hedge="no fault is certain, but there is a note: ",
        remarks=[_REMARK],
        limit=result.limit,
        facts={name: _summary(run, fields.get("steps")) for name, run in runs.items()},
        leads=leads.__iter__,
        heat=result.heat,
        strip=result.strip,
        sections=result.sections and dict.fromkeys(result.sections, ()),
        verbosities=ONE_SCREEN if result.sections else (FOLDED,),
        fields=fields | ({"leads": iter(leads)} if "leads" in fields else {}) | {"redacted": True},
        is_redacted=True,
    )


def redacted_finding(finding: Finding) -> Finding:
    kind = _matching(_NAME, finding.kind) or "unknown"
    checkpoint, last_good, tensor = (
        _matching(_CHECKPOINT, name) for name in (finding.checkpoint, finding.last_good, finding.tensor)
    )
    req, other = (name and alias(name) for name in (finding.req, finding.other_req))
    evidence = _figures(finding.evidence)
    said = [f"Its kind is {kind}.", f"It concerns {' and '.join(filter(None, [req, other]))}." if req else ""]
    said += [f"All is well through {last_good}." if last_good else "", f"The weight is {tensor}." if tensor else ""]
    if isinstance(distance := evidence.get("distance"), float) and isinstance(noise := evidence.get("noise"), float):
        said.append(f"The difference is {percent(distance)}, and rounding there is {percent(noise)}.")
    return Finding(
        kind,
        finding.severity,
        _TITLES.get(kind, kind.replace("_", " ")) + (f" at {checkpoint}" if checkpoint else ""),
        " ".join(filter(None, said)),
        **_numbers(finding, ("step", "rank", "pos", "layer")),
        req=req,
        checkpoint=checkpoint,
        last_good=last_good,
        other_req=other,
        ranks=finding.ranks,
        evidence=evidence,
        next=advice_for(kind, "") if finding.severity == "fault" else None,
        missing_evidence=finding.missing_evidence,
        tensor=tensor,
        victims=finding.victims and [alias(each) for each in finding.victims],
        time=finding.time,
    )


@dataclass(frozen=True)
class _Mapped:
    """It can be read more than once."""

    source: Callable[[], Iterable[Any]]
    edit: Callable[[Any], Any]

    def __iter__(self) -> Iterator[Any]:
        return map(self.edit, self.source())


def _matching(pattern: re.Pattern[str], text: object) -> str | None:
    return text if isinstance(text, str) and pattern.fullmatch(text) else None


def _number(value: object) -> Any:
    return value if isinstance(value, int | float) else None


def _word(value: object) -> str | None:
    return value if isinstance(value, str) and value in _WORDS else None


def _as_dict(value: Any) -> Mapping[str, Any]:
    return vars(value) if is_dataclass(value) else value if isinstance(value, Mapping) else {}


def _numbers(value: Any, names: Iterable[str]) -> dict[str, Any]:
    return {name: _number(_as_dict(value)[name]) for name in names if name in _as_dict(value)}


def _figures(evidence: Mapping[str, Any]) -> dict[str, Any]:
    kept = _numbers(evidence, _FIGURES) | {
        name: _word(evidence[name]) for name in ("reason", "source") if name in evidence
    }
    if isinstance(steps := evidence.get("steps"), list):
        kept["steps"] = list(map(_number, steps))
    if pattern := _matching(_NAME, _as_dict(evidence.get("pattern")).get("name")):
        kept["pattern"] = {"name": pattern}
    return kept


def _coverage(check: Coverage) -> Coverage:
    if check.name in _PLAIN_CHECKS:
        return check
    name = _matching(_NAME, check.name) or "other"
    if check.ran:
        return Coverage(name, True, check.rows, detail=f"{check.rows:,} checked")
    return Coverage(name, False, check.rows, reason=_LEFT_OUT)


def _lead(lead: Lead) -> Lead:
    figures = _figures(lead.evidence)
    message = f"{lead.kind}: {', '.join(f'{name} {value:.3g}' for name, value in figures.items())}"
    return Lead(lead.kind, alias(lead.req), lead.step, lead.pos, lead.time, message, figures)


def _run(run: Mapping[str, Any]) -> dict[str, Any]:
    versions = _as_dict(run.get("versions"))
    return dict.fromkeys(run) | {
        "id": alias(run["id"], "run"),
        "ranks": run["ranks"],
        "started": _number(run.get("started")),
        "sizes": _numbers(run.get("sizes"), ("tp", "pp", "dp")),
        "versions": {name: _matching(_VERSION, versions[name]) for name in _PACKAGES if name in versions},
        **{name: _word(run.get(name)) for name in ("level", "dtype", "device", "format")},
    }


def _summary(run: Mapping[str, Any], steps: Mapping[str, Any] | None) -> str:
    versions = [f"{name} {version}" for name, version in run["versions"].items() if version][:1]
    facts = [run["dtype"], run["level"], *versions, ranks_named(run["ranks"])]
    facts += [count(steps["count"], "step")] if steps else []
    facts += [f"started {utc(run['started'])}"] if run["started"] else []
    return " · ".join(filter(None, facts))


def _pair(pair: Any) -> dict[str, Any]:
    names = {
        "req": alias(pair.req),
        "other_req": alias(pair.other_req),
        "first_diff": _matching(_CHECKPOINT, pair.first_diff),
    }
    return _numbers(pair, ("step", "pos", "other_step", "differing", "compared", "distance")) | names


_LOGPROB_FIGURES = ("tokens", "mean_abs", "p99_abs", "max_abs", "kl", "ratio_min", "ratio_max", "of_gaps")
# The JSON's other keys are null.
_FIELDS: dict[str, Callable[[Any], Any]] = {
    "run": _run,
    "good": _run,
    "bad": _run,
    "other_runs": lambda runs: list(map(_run, runs)),
    "steps": lambda steps: _numbers(steps, ("first", "last", "count")),
    "pairs": lambda pairs: map(_pair, pairs),
    "verdicts": lambda verdicts: {alias(run, "run"): _word(verdict) for run, verdict in verdicts.items()},
    "matches": lambda matches: ({"run": alias(each["run"], "run"), "req": alias(each["req"])} for each in matches),
    "logprobs": lambda logprobs: _numbers(logprobs, _LOGPROB_FIGURES) | {"worst": []},
}
