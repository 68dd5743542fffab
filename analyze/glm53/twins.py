"""The twin comparisons that the glm53 recorder made, on every rank."""

from tapreport.analyze.checks.base import Check, Context
from tapreport.analyze.reader.foreign import Fields
from tapreport.analyze.reader.stream import StepGroup
from tapreport.analyze.result.finding import Coverage, Finding
from tapreport.analyze.result.phrases import agree_through, count, listed, ranks_named
from tapreport.analyze.result.store import PairStep
from tapreport.tap.format.roles import layer_in_name

from .record import Glm53Step

_MOST_NAMED = 4


class Glm53TwinCheck(Check[Glm53Step]):
    def __init__(self, context: Context[Glm53Step]) -> None:
        super().__init__(context)
        self._split: set[tuple[str, str]] = set()

    def on_step(self, group: StepGroup[Glm53Step]) -> None:
        views: dict[tuple[str, str, int | None], list[tuple[int, int, Fields]]] = {}
        for rank, step in group.records.items():
            for pair in step.pairs:
                if self.context.req in pair["a"] or self.context.req in pair["b"]:
                    checkpoint_index = (
                        step.index_of(pair["first_diff"]) if pair.get("first_diff") else len(step.cps) + 1
                    )
                    views.setdefault((pair["a"], pair["b"], pair.get("pos")), []).append((checkpoint_index, rank, pair))
        for (a, b, pos), by_rank in views.items():
            checkpoint_index, rank, pair = min(by_rank, key=lambda view: view[:2])
            self.rows += bool(pair.get("ncp", 1))
            if self.context.all_pairs:
                facts = pair.get("first_diff"), pair.get("ndiff"), pair.get("ncp")
                self.context.store.add_pair(PairStep(group.step, pos, b, a, group.step, *facts))
            if pair.get("first_diff") and (a, b) not in self._split:
                self._split.add((a, b))
                ranks = [view[1] for view in by_rank if view[0] == checkpoint_index]
                self.report(_explain(group.records[rank], pair, checkpoint_index, ranks), checkpoint_index)

    def coverage(self) -> list[Coverage]:
        detail = f"{count(self.rows, 'row')} against a twin in the same batch, by hash"
        return [Coverage.of("pairs", self.rows, detail, "the recorder compared no twins")]


def _explain(step: Glm53Step, pair: Fields, checkpoint_index: int, ranks: list[int]) -> Finding:
    first, differing, size = str(pair["first_diff"]), pair.get("diffs") or [], pair.get("first_diff_nbytes_ne")
    last_good = list(step.cps)[checkpoint_index - 1] if 0 < checkpoint_index < len(step.cps) else None
    some = differing[:_MOST_NAMED]  # the recorder lists only the first few itself
    names = f"{': ' if len(some) == pair.get('ndiff') else ', starting with '}{listed(some)}" if some else ""
    message = (
        f"{pair['a']} and {pair['b']} {agree_through(last_good)}differ"
        f"{'' if size is None else f' in {size} bytes'} on {ranks_named(ranks)}. "
        f"{pair.get('ndiff')} of {pair.get('ncp')} checkpoints differ{names}. "
        "This tap holds only hashes, so it cannot say by how much, or which twin is wrong."
    )
    return Finding(
        "pair_split",
        "fault",
        f"twins split at {first}",
        message,
        step=step.step,
        rank=ranks[0],
        ranks=ranks,
        req=pair["b"],
        other_req=pair["a"],
        pos=pair.get("pos"),
        layer=layer_in_name(first),
        checkpoint=first,
        last_good=last_good,
        evidence={"differing": pair.get("ndiff"), "compared": pair.get("ncp"), "bytes": size, "checkpoints": differing},
    )
