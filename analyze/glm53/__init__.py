"""Taps of the glm53 recorder. They hold hashes only, and that recorder has judged twins and caches itself."""

from tapreport.analyze.reader.foreign import Fields

from . import record, runs, skim
from .events import Glm53EventCheck
from .heat import Glm53HeatMap
from .ranks import Glm53RankCheck
from .timelines import store_glm53_tokens
from .twins import Glm53TwinCheck


class Glm53Format:
    name = "glm53"
    checks = (Glm53TwinCheck, Glm53EventCheck, Glm53RankCheck, Glm53HeatMap)
    rank_of = staticmethod(runs.rank_of)
    describe_first_step = staticmethod(runs.describe_first_step)
    group_runs = staticmethod(runs.group_runs)
    store_tokens = staticmethod(store_glm53_tokens)
    skim = staticmethod(skim.skim_line)
    decode = staticmethod(record.decode_glm53_step)

    def matches(self, fields: Fields) -> bool:
        return "format" not in fields if fields.get("header") else "step" in fields and "rows" in fields
