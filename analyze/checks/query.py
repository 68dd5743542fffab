"""What a report is asked for."""

from dataclasses import dataclass

from tapreport.analyze.reader.reply import Reply
from tapreport.analyze.reader.time_window import TimeWindow
from tapreport.tap.format.step_range import StepRange


@dataclass(frozen=True)
class Query:
    steps: StepRange = StepRange()  # noqa: RUF009 (it is frozen)
    req: str = ""
    run: str | None = None
    all_pairs: bool = False
    tokenizer: str | None = None
    charts: bool = False
    reply: Reply | None = None
    text: str = ""
    window: TimeWindow = TimeWindow()  # noqa: RUF009 (it is frozen)
