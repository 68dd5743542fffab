from itertools import accumulate

import numpy as np
import torch

from tapreport.tap.frame import Arrival
from tapreport.tap.prefixes import Prefixes
from tapreport.tap.record import Admission, Media
from tests.tap.test_fingerprint import splitmix

TOKENS = [5, 9, 200, 17, 33, 4]


def admit(tokens=TOKENS, **fields):
    prefixes = Prefixes()
    prefixes.update([], [Admission("r", list(tokens), len(tokens), **fields)])
    return prefixes


def feed(prefixes, start, tokens):
    return prefixes.feed(["r"], np.array([len(tokens)]), np.array([start]), np.array(tokens)).tolist()


WHOLE = feed(admit(), 0, TOKENS)


def test_keys_are_fixed_by_the_format():
    terms = [splitmix(token, pos) for pos, token in enumerate(TOKENS)]
    assert [splitmix(total, -1) for total in accumulate(terms)] == WHOLE  # index -1 adds nothing


def test_chunks_cache_hits_and_decoding_give_the_same_keys():
    chunked, decoding = admit(), admit(TOKENS[:2])
    assert feed(chunked, 0, TOKENS[:4]) + feed(chunked, 4, TOKENS[4:]) == WHOLE
    assert feed(admit(cached=4), 4, TOKENS[4:]) == WHOLE[4:]
    assert feed(decoding, 0, TOKENS[:2]) + [feed(decoding, p, [TOKENS[p]])[0] for p in range(2, 6)] == WHOLE


def test_rejected_drafts_leave_no_trace():
    prefixes = admit(TOKENS[:3])
    feed(prefixes, 0, TOKENS[:3])
    feed(prefixes, 3, [17, 99, 98])
    assert feed(prefixes, 4, TOKENS[4:]) == WHOLE[4:]


def test_order_adapter_and_media_change_the_key():
    assert feed(admit(), 0, [9, 5, *TOKENS[2:]])[-1] != WHOLE[-1]
    assert not set(feed(admit(adapter="sql"), 0, TOKENS)) & set(WHOLE)
    cat, dog = (feed(admit(media=[Media(2, name)]), 0, TOKENS) for name in ("cat", "dog"))
    assert cat[:2] == dog[:2] == WHOLE[:2]
    assert not set(cat[2:]) & set(dog[2:])
    assert feed(admit(media=[Media(2, "cat")], cached=4), 4, TOKENS[4:]) == cat[4:]


def test_after_a_lost_step_only_the_prompt_is_known():
    prefixes = admit(TOKENS[:3])
    feed(prefixes, 0, [*TOKENS[:3], 99, 98])
    prefixes.miss_steps()
    assert feed(prefixes, 4, [33]) == [0]
    prefixes = admit()
    prefixes.miss_steps()
    assert feed(prefixes, 4, TOKENS[4:]) == WHOLE[4:]


def test_embeddings_and_a_bidirectional_prompt_change_the_first_key():
    def first_key(tokens, **fields):
        admission = Arrival(Admission("r", tokens, len(tokens)), **fields).identified()
        return feed(admit(tokens, media=admission.media), 0, tokens)[0]

    assert first_key([1, 2]) == first_key([1, 3])
    assert first_key([1, 2], whole_prompt=True) != first_key([1, 3], whole_prompt=True)
    keys = [first_key([0, 0], embeddings=torch.full((2, 4), x, dtype=torch.bfloat16)) for x in (1, 1, 2)]
    assert keys[0] == keys[1] != keys[2]
