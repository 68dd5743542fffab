from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tapreport.tap.format.step_range import StepRange
from tapreport.tap.settings import VARIABLES, SettingError, Settings, read_settings


@pytest.mark.parametrize("value", ["", "0", "off", " OFF ", "false"])
def test_off(value):
    assert read_settings({"VLLM_TAP": value, "VLLM_TAP_ROWS": "nonsense"}) is None


@pytest.mark.parametrize("value", ["1", " 1 ", "light", "TRUE", "1\r", '"1"', "'on'"])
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
        ("VLLM_TAP_DIR", "~no-such-user/tap"),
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


seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)
PADDING = st.text(" \t\r\n\N{NO-BREAK SPACE}", max_size=2)
ENDS = st.none() | st.integers(0, 10**18 - 1)
VALUES = st.text(max_size=8) | st.text("0123456789-.e_ \"'~/infa", max_size=24) | st.just("9" * 5000)


@seeded
@given(ENDS, ENDS, st.sampled_from("-\N{EN DASH}"), st.lists(PADDING, min_size=4, max_size=4))
def test_a_range_reads_the_same_however_it_is_spaced(first, last, dash, pads):
    parts = ("" if part is None else part for part in (first, dash, last, ""))
    text = "".join(f"{pad}{part}" for pad, part in zip(pads, parts, strict=True))
    if (first, last) == (None, None) or (None not in (first, last) and first > last):
        with pytest.raises(ValueError):
            StepRange.parse(text)
    else:
        assert StepRange.parse(text) == StepRange.parse(str(StepRange(first, last))) == StepRange(first, last)


@seeded
@given(st.sampled_from(VARIABLES), VALUES)
def test_any_value_gives_usable_settings_or_is_refused_by_name(name, value):
    try:
        read = read_settings({"VLLM_TAP": "1", name: value})
    except SettingError as error:
        assert str(error).startswith(f"{name}=")
    else:
        assert read is None or (read.max_bytes > 0 and (read.rows or 0) >= 0 and read.audit_bytes("cpu") >= 0)


@seeded
@given(PADDING, PADDING, st.sampled_from(["", "'", '"']), st.sampled_from([str.upper, str.title, str.lower]))
def test_case_spaces_and_quotes_change_no_setting(before, after, quote, case):
    plain = {"VLLM_TAP": "ops", "VLLM_TAP_ROWS": "all", "VLLM_TAP_VECTORS": "off", "VLLM_TAP_MAX_MB": "1e3"}
    dressed = {name: f"{before}{quote}{case(value)}{quote}{after}" for name, value in plain.items()}
    assert read_settings(dressed) == read_settings(plain)
