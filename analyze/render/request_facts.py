"""The words for a request's facts and for a lead's place, which the text and the page share."""

import json

from tapreport.analyze.result.phrases import count, listed, utc
from tapreport.analyze.result.timelines import Lead, Timelines

_MOST_NEIGHBOURS = 6


def fact_lines(timelines: Timelines, req: str) -> list[tuple[str, str]]:
    """Labels and texts. There are none unless the report is about chosen requests."""
    if not (timelines.is_chosen and timelines.facts and req in timelines.source):
        return []
    facts, lines = timelines.facts(req), []
    if facts.time:
        lines.append(("time", utc(facts.time)))
    if facts.settings is not None:
        given = {name: value for name, value in facts.settings.items() if value not in (None, [], {})}
        given |= {"adapter": facts.adapter} if facts.adapter else {}
        settings = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in given.items())
        lines.append(("settings", " ".join(settings) or "none were recorded"))
    if facts.cached is not None:
        lines.append(("cached", f"{count(facts.cached, 'token')} of its prompt came from the prefix cache"))
    if facts.neighbours is not None:
        names = (f"{each.req} ({count(each.steps, 'step')})" for each in facts.neighbours)
        lines.append(("neighbours", listed(names, _MOST_NEIGHBOURS) or "none: it ran alone"))
    return lines


def lead_place(lead: Lead) -> str:
    parts = [f"step {lead.step}", *[f"position {lead.pos}"] * (lead.pos is not None)]
    return " · ".join([*parts, utc(lead.time)] if lead.time else parts)
