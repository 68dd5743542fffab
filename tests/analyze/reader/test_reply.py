"""A client's reply, as people save it."""

import json

import pytest

from tapreport.analyze.reader.reply import read_reply
from tapreport.analyze.result.errors import InputError

WHOLE = {"id": "cmpl-1", "choices": [{"index": 0, "text": "café 你好", "token_ids": [4, 5]}]}
CHUNKS = [
    {"id": "cmpl-1", "choices": [{"index": 0, "text": text, "token_ids": [token]}]}
    for text, token in (("café", 4), (" 你好", 5))
]
PRETTY = json.dumps(WHOLE, indent=2, ensure_ascii=False)
STREAM = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in CHUNKS) + "data: [DONE]\n\n"


@pytest.mark.parametrize(
    "saved",
    [
        PRETTY.encode(),
        PRETTY.encode("utf-8-sig"),
        PRETTY.replace("\n", "\r\n").encode("utf-16"),
        STREAM.encode(),
        f": keep-alive\n\n{STREAM}".replace("\n", "\r\n").encode(),
        json.dumps(CHUNKS).encode(),
        "\n".join(map(json.dumps, CHUNKS)).encode(),
    ],
)
def test_every_form_gives_the_same_reply(tmp_path, saved):
    (path := tmp_path / "reply").write_bytes(saved)
    reply = read_reply(path)
    assert (reply.id, reply.choices[0].texts, reply.choices[0].token_ids) == ("cmpl-1", {"text": "café 你好"}, [4, 5])


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        ("", "no JSON object"),
        (PRETTY[:-9], "line"),
        ("HTTP/1.1 200 OK\n\n" + PRETTY, "Give the body"),
        ('{"error": {"message": "no such model"}}', "no such model"),
        (PRETTY + PRETTY.replace("cmpl-1", "cmpl-2"), "2 replies"),
        ('{"id": "resp-1", "output": []}', "no 'choices'"),
    ],
)
def test_anything_else_is_refused_with_its_cause(tmp_path, saved, cause):
    (path := tmp_path / "reply").write_text(saved, encoding="utf-8")
    with pytest.raises(InputError, match=cause):
        read_reply(path)
