"""The JSON keys that release a383e56 printed. `fixtures/released-keys.json` was written by that release."""

import json
from pathlib import Path

FIXTURES = Path(__file__).parents[1] / "fixtures"


def key_paths(value, path=""):
    """Every key in a JSON value, as in `.findings[].evidence.slot`."""
    if isinstance(value, dict):
        return {found for key, item in value.items() for found in (f"{path}.{key}", *key_paths(item, f"{path}.{key}"))}
    return {found for item in value for found in key_paths(item, f"{path}[]")} if isinstance(value, list) else set()


def missing_keys(case, printed):
    return set(json.loads((FIXTURES / "released-keys.json").read_text())[case]) - key_paths(printed)
