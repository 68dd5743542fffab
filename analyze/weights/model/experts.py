"""Whether every expert is there, one by one or in a fused tensor."""

import re
from collections.abc import Iterator

from tapreport.analyze.result.finding import Finding
from tapreport.analyze.result.phrases import count
from tapreport.analyze.result.weight_findings import weights_finding
from tapreport.analyze.weights.config import ModelConfig

from .outline import Stack

MOST_EXPERTS = 1 << 14
EXPERT = re.compile(r"(?P<experts>(.*\.)?experts)\.(?P<number>\d{1,6})\.(?P<rest>.+)")
FUSED = re.compile(r"(.*\.)?experts\.\w+(\.weight)?|.*moe\.(input|output)_linear\.weight")
_ROUTER = re.compile(r"(gate|router)(?!.*bias$)")
_USUAL_ROUTER = re.compile(r"(?P<module>mlp|block_sparse_moe|feed_forward)\.(gate|router(\.layer)?)\.weight")


def has_experts(stack: Stack) -> bool:
    patterns = EXPERT, FUSED, _USUAL_ROUTER
    return any(pattern.fullmatch(name) for layer in stack.layers.values() for name in layer for pattern in patterns)


def expert_counts(config: ModelConfig) -> frozenset[int]:
    """A router may also choose among shared experts, or experts that do nothing."""
    others = [config.size(key) or 0 for key in config.text if re.search("(shared|zero)_experts?(_num)?$", key)]
    return frozenset(stated + more for stated in config.sizes("num_experts").values() for more in (0, *others))


def check_experts(stack: Stack) -> Iterator[Finding]:
    config = stack.config
    if not (counts := config.sizes("num_experts")):
        return
    numbers = {match["number"] for layer in stack.layers.values() for match in map(EXPERT.fullmatch, layer) if match}
    key, stated = min(counts.items(), key=lambda item: item[1] != len(numbers))
    says = f"{key} is {stated:,} in {config.file}"
    allowed = expert_counts(config)
    absent, extra, incomplete, misfits, unrouted = (list[str]() for _ in range(5))
    for number, layer in sorted(stack.layers.items()):
        prefix, modules = f"{stack.name}.{number}.", dict[str, dict[int, set[str]]]()
        for match in filter(None, map(EXPERT.fullmatch, layer)):
            modules.setdefault(match["experts"], {}).setdefault(int(match["number"]), set()).add(match["rest"])
        routers = [
            shape
            for name, shape in layer.items()
            if "experts." not in name and "shared_expert" not in name and _ROUTER.search(name.replace("gate_proj", ""))
        ]
        # Some models have a set of experts, and a router, for each modality.
        is_routed_as_stated = sum(stated in (shape or ()) and len(shape or ()) == 2 for shape in routers) > 1
        for module, experts in modules.items():
            every, name = sorted(set().union(*experts.values())), prefix + module
            absent += [f"{name}.{n}" for n in range(min(stated, MOST_EXPERTS)) if n not in experts]
            if not is_routed_as_stated and len(experts) not in allowed:
                extra += [f"{name}.{n}" for n in sorted(experts) if n >= stated]
            counted = [n for n in sorted(experts) if n < stated]
            incomplete += [f"{name}.{n}.{rest}" for n in counted for rest in every if rest not in experts[n]]
        fused = {name: shape for name, shape in layer.items() if FUSED.fullmatch(name)}
        misfits += [prefix + name for name, its in fused.items() if its and len(its) > 2 and its[0] not in allowed]
        for router in filter(None, map(_USUAL_ROUTER.fullmatch, layer)):
            within = [name for name in layer if name.startswith(router["module"]) and name.count(".") > 1]
            if not (modules or fused) and all(re.search("shared|gate\\.|router", name) for name in within):
                absent.append(f"{prefix}{router['module']}.experts")
        if (modules or fused) and not routers:
            unrouted.append(prefix[:-1])
    for names, kind, title, message in (
        (absent, "missing_expert", "experts are missing", f"{says}, and there is no {{}}."),
        (
            extra,
            "extra_expert",
            f"{count(len(extra), 'expert')} too many",
            f"{says}, so a loader has no place for {{}}.",
        ),
        (incomplete, "missing_tensor", "an expert is incomplete", "There is no {}, which the other experts have."),
        (misfits, "wrong_shape", "a fused tensor has other experts", f"{says}, which is not the first axis of {{}}."),
        (unrouted, "missing_tensor", "a router is missing", "There are experts and no router in {}."),
    ):
        if names:
            yield weights_finding(names, kind, "fault", title, message, file=config.file)
