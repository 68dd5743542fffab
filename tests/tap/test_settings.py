from pathlib import Path

import pytest

from tapreport.tap.settings import SettingError, Settings, read_settings
from tapreport.tap.steps import StepRange


@pytest.mark.parametrize("value", ["", "0", "off", " OFF ", "false"])
def test_off(value):
    assert read_settings({"VLLM_TAP": value, "VLLM_TAP_ROWS": "nonsense"}) is None


@pytest.mark.parametrize("value", ["1", " 1 ", "light", "TRUE"])
def test_defaults(value):
    assert read_settings({"VLLM_TAP": value}) == Settings("light", Path("vllm-tap"), "", 16, "split", 4096 << 20)


def test_every_variable():
    environ = {
        "VLLM_TAP": "Deep",
        "VLLM_TAP_DIR": "/Data/Tap",
        "VLLM_TAP_REQ": "Cmpl-7",
        "VLLM_TAP_ROWS": "all",
        "VLLM_TAP_VECTORS": "200 - 320",
        "VLLM_TAP_MAX_MB": "0.5",
    }
    assert read_settings(environ) == Settings("deep", Path("/Data/Tap"), "Cmpl-7", None, StepRange(200, 320), 1 << 19)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("VLLM_TAP", "verbose"),
        ("VLLM_TAP_ROWS", "-1"),
        ("VLLM_TAP_ROWS", "many"),
        ("VLLM_TAP_VECTORS", "9-3"),
        ("VLLM_TAP_VECTORS", "some"),
        ("VLLM_TAP_MAX_MB", "0"),
        ("VLLM_TAP_MAX_MB", "nan"),
        ("VLLM_TAP_MAX_MB", "4GB"),
    ],
)
def test_a_bad_value_is_named(name, value):
    with pytest.raises(SettingError, match=f"{name}='{value}'"):
        read_settings({"VLLM_TAP": "1", name: value})


@pytest.mark.parametrize(("text", "inside"), [("2-3", [2, 3]), ("3-", [3, 4]), ("-2", [1, 2]), ("3", [3])])
def test_step_ranges(text, inside):
    steps = StepRange.parse(text)
    assert [step for step in range(1, 5) if step in steps] == inside
    assert str(steps) == text


@pytest.mark.parametrize("text", ["", "-", "a", "1-2-3", "1 2", "5-4", "1.5"])
def test_bad_step_ranges(text):
    with pytest.raises(ValueError, match=repr(text)):
        StepRange.parse(text)
