"""What a command hands over to be drawn. It knows no engine and no tap format."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ...charts import HeatMap, Strip
from ...findings import Coverage, Finding, Verdict
from ...scratch import Timeline
from ...tokenizer import Decode


@dataclass(frozen=True)
class Page:
    """All its text is escaped and cut to length when it is drawn. Each iterable is read once."""

    verdict: Verdict
    headline: str  # what follows the verdict
    findings: Iterable[Finding]  # the likeliest root cause first
    checks: Sequence[Coverage]
    facts: Mapping[str, str] = field(default_factory=dict)  # about the run, shown under the verdict
    heat: HeatMap | None = None
    strip: Strip | None = None
    timelines: Iterable[Timeline] = ()  # only the first few are drawn, so those that findings name go first
    requests: int | None = None  # how many timelines there are, if `timelines` is not all of them
    decode: Decode | None = None
