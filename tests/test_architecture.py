"""The import rules of docs/development.md. `make lint` runs this."""

import ast
import importlib.util
from collections import Counter
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = "tap hooks analyze selftest"
SOURCES = sorted(path.relative_to(ROOT) for top in PACKAGES.split() for path in (ROOT / top).rglob("*.py"))

ADAPTER = "tap/recorder tap/format tap/settings tap/messages"
READING = "analyze/reader analyze/result tap/format"
# Each folder, and the others that it may import.
MAY_IMPORT = {
    "tap/format": "",
    "tap/settings": "tap/format",
    "tap/noise": "tap/format",
    "tap/messages": "tap/format tap/settings",
    "tap/checks": "tap/format tap/noise",
    "tap/kernels": "tap/format",
    "tap/capture": "tap/format tap/settings tap/messages tap/kernels",
    "tap/control": "tap/settings",
    "tap/link": "tap/messages tap/writer",
    "tap/sender": "tap/format tap/settings tap/control tap/messages tap/capture tap/link",
    "tap/writer": "tap/format tap/control tap/settings tap/messages tap/checks tap/noise",
    "tap/recorder": "tap",
    "tap/__init__": "",
    "hooks/common": ADAPTER,
    "hooks/vllm": f"{ADAPTER} hooks/common",
    "hooks/reference": f"{ADAPTER} hooks/common",
    "hooks/__init__": "hooks/common",
    "analyze/result": "tap/format",
    "analyze/reader": "analyze/result tap/format",
    "analyze/checks": f"{READING} tap/checks tap/noise",
    "analyze/glm53": f"{READING} analyze/checks",
    "analyze/diff": f"{READING} tap/settings tap/noise",
    "analyze/probe": f"{READING} analyze/checks analyze/diff",
    "analyze/watch": f"{READING} analyze/checks",
    "analyze/reference": f"{READING} analyze/diff tap/settings",
    "analyze/weights": "analyze/result",
    "analyze/render": "analyze/result tap/format",
    "analyze/cli": "analyze tap/format tap/settings tap/control",
    "analyze/__init__": "",
    "analyze/__main__": "analyze/cli",
    "selftest": f"{ADAPTER} {READING} tap/kernels hooks/common analyze/checks",
}
MAY_IMPORT_IN_A_FUNCTION = {"analyze/reference": "hooks/reference", "analyze/cli": "selftest"}
# The only places that may load each library as they are imported, directly or through another module.
LIBRARIES = {
    "torch": "tap/kernels tap/capture tap/sender tap/recorder hooks/common hooks/vllm hooks/reference "
    "analyze/reader/dump analyze/diff/dumps selftest",
    "vllm": "hooks/vllm",
    "transformers": "hooks/reference",
    "prometheus_client": "analyze/watch/metrics analyze/cli/watch_loop",
    "jinja2": "analyze/render/html",
}


def within(name, folders):
    return any(name == folder or name.startswith(f"{folder}/") for folder in folders.split())


def imports_of(name, text):
    """Each module that it imports, as a path, and whether it does so as it is imported itself."""
    package = ".".join(["tapreport", *name.split("/")[:-1]])

    def walk(node, at_import):
        if isinstance(node, ast.Import):
            yield from ((alias.name, at_import) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from ((f"{module}.{alias.name}", at_import) for alias in node.names)
        is_late = isinstance(node, ast.FunctionDef) or (
            isinstance(node, ast.If) and "TYPE_CHECKING" in ast.dump(node.test)
        )
        for child in ast.iter_child_nodes(node):
            yield from walk(child, at_import and not is_late)

    return [
        (module.removeprefix("tapreport.").replace(".", "/"), early) for module, early in walk(ast.parse(text), True)
    ]


def violations(sources):
    imports = {name: imports_of(name, text) for name, text in sources.items()}

    @cache
    def loaded_by(name):
        """What it imports as it is imported, with each package above that."""
        targets = [Path(target) for target, early in imports[name] if early]
        paths = {path.as_posix() for target in targets for path in (target, *target.parents)}
        return paths | {f"{path}/__init__" for path in paths}

    def loads(name, library, seen):
        modules = (loaded_by(name) & imports.keys()) - seen
        seen |= modules
        return library in loaded_by(name) or any(loads(module, library, seen) for module in modules)

    for name in sources:
        if (folder := next((folder for folder in MAY_IMPORT if within(name, folder)), None)) is None:
            yield f"{name} is in no folder that has a rule"
            continue
        for target, early in imports[name]:
            allowed = f"{folder} {MAY_IMPORT[folder]} {'' if early else MAY_IMPORT_IN_A_FUNCTION.get(folder, '')}"
            if within(target, f"{PACKAGES} fixtures tests bench") and not within(target, allowed):
                yield f"{name} imports {target}"
        for library, folders in LIBRARIES.items():
            if not within(name, folders) and loads(name, library, {name}):
                yield f"{name} loads {library}"


def test_each_folder_imports_only_what_it_may():
    sources = {path.with_suffix("").as_posix(): (ROOT / path).read_text() for path in SOURCES}
    assert list(violations(sources)) == []


@pytest.mark.parametrize(
    ("sources", "broken"),
    [
        ({"tap/writer/a": "from ..capture.ring import D2HRing"}, "tap/writer/a imports tap/capture/ring/D2HRing"),
        (
            {"analyze/diff/a": "def f():\n from tapreport.analyze import checks"},
            "analyze/diff/a imports analyze/checks",
        ),
        ({"hooks/common/a": "import vllm.envs"}, "hooks/common/a loads vllm"),
        (
            {"analyze/reader/a": "from .dump import f", "analyze/reader/dump": "import torch"},
            "analyze/reader/a loads torch",
        ),
        ({"selftest/a": "from fixtures import rig"}, "selftest/a imports fixtures/rig"),
        ({"analyze/cli/a": "import tapreport.selftest.run"}, "analyze/cli/a imports selftest/run"),
        ({"tap/new": ""}, "tap/new is in no folder that has a rule"),
    ],
)
def test_a_broken_rule_is_found(sources, broken):
    assert list(violations(sources)) == [broken]


def test_no_two_public_classes_share_a_name():
    bodies = (ast.parse((ROOT / path).read_text()).body for path in SOURCES)
    names = Counter(node.name for body in bodies for node in body if isinstance(node, ast.ClassDef))
    assert [name for name, times in names.items() if times > 1 and not name.startswith("_")] == []
