"""Bounds on the set that top-k, top-p and min-p keep, from a row's best logits and what is known of the rest.

Kernels break ties and add up in different ways, so a token is forbidden, or surely allowed, only if that holds however
they do. Each array has an entry for each sampled token.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tapreport.tap.format.scores import TIE
from tapreport.tap.format.types import Flags, Floats
from tapreport.tap.noise.limits import TOP_P_SLACK


@dataclass(frozen=True)
class Truncation:
    """Logits are after masks and penalties, and before the temperature. A token's weight is 1 at `origin`."""

    logits: Floats  # [tokens, candidates], the best first
    sampled: Floats  # or an upper bound
    origin: Floats
    rest: Floats  # no other token's logit is above this
    rest_weight: tuple[Floats, Floats]  # all of theirs together: at least, and at most
    count_above: Floats  # at least so many tokens, of so much weight, are better than the sampled one
    weight_above: Floats
    temperature: Floats  # 1 for a greedy request
    top_k: Floats  # infinity is none
    top_p: Floats
    min_p: Floats

    def weight(self, logits: Floats) -> Floats:
        return np.asarray(np.exp((logits.T - self.origin) / self.temperature).T)

    @cached_property
    def rank(self) -> Floats:
        """At least, from 1."""
        return np.asarray(1 + np.fmax(self.count_above, self._above.sum(1)))

    @cached_property
    def mass_above(self) -> Floats:
        """At least, as a share of what top-k and min-p leave."""
        return np.asarray(np.fmax(self.weight_above, (self._weights * self._above).sum(1)) / self._before_top_p[1])

    def violations(self) -> dict[str, Flags]:
        masked = {"masked": self.sampled == -np.inf}
        if not self._cuts:
            return masked
        return masked | {
            "top_k": self.rank > self.top_k,
            "min_p": self.sampled < self._min_p_edge - TIE,
            "top_p": self.mass_above > self.top_p + TOP_P_SLACK,
        }

    def surely_allowed(self) -> Flags:
        if not self._cuts:
            return np.ones(len(self.sampled), bool)
        rivals = self.logits >= self.sampled[:, None] - TIE  # it is one of them
        others = ((self._weights * rivals).sum(1) - self.weight(self.sampled)) / self._before_top_p[0]
        within = (rivals.sum(1) <= self.top_k) & (self.sampled > self._min_p_edge + TIE)
        within &= (self.top_p >= 1) | (others < self.top_p - TOP_P_SLACK)
        return np.asarray((within & (self.sampled > self.rest + TIE)) | (self._keeps_all & (self.top_p >= 1)))

    def kept_weight(self) -> tuple[Floats, Floats]:
        """At least, and at most."""
        (least, most), rows, sums = self._before_top_p, np.arange(len(self.logits)), self._weights.cumsum(1)
        in_order = self.logits > self.rest[:, None] + TIE  # no unseen token comes before these

        def reaching(weight: Floats) -> tuple[Flags, Floats, Floats]:
            """Whether the candidates reach it; and at the first that does, their sum and its logit."""
            last = (sums >= weight[:, None]).argmax(1)
            return (sums[rows, last] >= weight) & in_order[rows, last], sums[rows, last], self.logits[rows, last]

        target = (self.top_p - TOP_P_SLACK) * least
        found, total, _ = reaching(target)
        low = np.where(found, np.fmin(total, least), target)
        found, _, edge = reaching((self.top_p + TOP_P_SLACK) * most)
        high = np.where(found, np.fmin(self._weight_from(edge - TIE), most), most)
        return np.where(self.top_p < 1, low, least), np.where(self.top_p < 1, high, most)

    @cached_property
    def _cuts(self) -> bool:
        """Whether any token's request has one of the three."""
        return not (self._keeps_all & (self.top_p >= 1)).all()

    @cached_property
    def _weights(self) -> Floats:
        return self.weight(self.logits)

    @cached_property
    def _above(self) -> Flags:
        return self.logits > self.sampled[:, None] + TIE

    @cached_property
    def _min_p_edge(self) -> Floats:
        return np.asarray(self.logits[:, 0] + self.temperature * np.log(self.min_p))

    @cached_property
    def _keeps_all(self) -> Flags:
        return np.asarray(np.isinf(self.top_k) & (self.min_p == 0))

    @cached_property
    def _before_top_p(self) -> tuple[Floats, Floats]:
        """The weight that top-k and min-p leave: at least, and at most."""
        in_top_k = np.arange(self.logits.shape[1]) < self.top_k[:, None]
        kth = np.where(self.top_k <= self.logits.shape[1], np.where(in_top_k, self.logits, np.inf).min(1), -np.inf)
        edge = np.fmax(kth, self._min_p_edge) - TIE
        # A better token that is no candidate would raise min-p's edge.
        highest_edge = np.fmax(self.logits[:, 0], self.rest) + self.temperature * np.log(self.min_p)
        sure = in_top_k & ~(self.logits <= highest_edge[:, None] + TIE)
        least = (self._weights * sure).sum(1) + np.where(self._keeps_all, self.rest_weight[0], 0)
        return least, self._weight_from(edge) + np.where(edge <= self.rest, self.rest_weight[1], 0)

    def _weight_from(self, edge: Floats) -> Floats:
        return np.asarray((self._weights * (self.logits >= edge[:, None])).sum(1))
