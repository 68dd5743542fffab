"""A list of weights, as a finding."""

import re
from collections.abc import Sequence
from typing import Any

from .finding import Finding, Severity
from .phrases import listed

_MOST_NAMES = 200


def _layer_of(name: str) -> int | None:
    found = re.search(r"(?:^|\.)(?:layers|h|blocks)\.(\d{1,9})\.", name)
    return int(found[1]) if found else None


def weights_finding(
    names: Sequence[str], kind: str, severity: Severity, title: str, message: str, **fields: Any
) -> Finding:
    """`message` has `{}` where the names go."""
    first = names[0] if names else None
    return Finding(
        kind,
        severity,
        title,
        message.replace("{}", listed(names, 4), 1),
        layer=_layer_of(first or ""),
        tensor=first,
        evidence={"tensors": list(names[:_MOST_NAMES]), "count": len(names)},
        **fields,
    )
