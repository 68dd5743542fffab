"""Taps in format 2, from real vLLM. Later releases must open them whole, so never write them again."""

from tests.released import FIXTURES

TAPS = FIXTURES / "taps"


def outputs(result):
    return [(len(each["prompt"]), [token["token"] for token in each["tokens"]]) for each in result.json["tokens"]]


def test_a_journal_with_digests_evidence_and_an_abrupt_end(report, tmp_path):
    for path in (TAPS / "format2-guard").glob("tap-rank?.jsonl"):  # without the evidence
        (tmp_path / path.name).write_bytes(path.read_bytes())
    whole, journal = report(TAPS / "format2-guard"), report(tmp_path)
    for result in (whole, journal):
        assert result.kinds == ["kv_changed", "abrupt_end", "abrupt_end"]
        assert (result.first("step", "rank", "layer"), result.json["steps"]["count"]) == ((5, 1, 1), 9)
    assert outputs(whole) == outputs(journal)
    assert [(prompt, tokens[:3]) for prompt, tokens in outputs(journal)] == [(43, [38, 75, 104]), (43, [29, 233, 40])]


def test_thinned_segments(report):
    result = report(TAPS / "format2-thinned")
    ((prompt, tokens),) = outputs(result)
    assert (result.code, result.findings, prompt, tokens[:3], len(tokens)) == (0, [], 42, [74, 161, 233], 60)
