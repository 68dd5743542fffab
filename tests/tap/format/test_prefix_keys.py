from itertools import accumulate

import numpy as np
import torch

from tapreport.tap.format.prefix_keys import PrefixKeys
from tapreport.tap.format.records import Media, NewRequest
from tapreport.tap.messages.step import NewRequestInputs
from tapreport.tap.writer.assemble import with_input_digests
from tests.tap.kernels.test_whole_tensor import splitmix

TOKENS = [5, 9, 200, 17, 33, 4]


def admit(tokens=TOKENS, **fields):
    prefix_keys = PrefixKeys()
    prefix_keys.update([], [NewRequest("r", list(tokens), len(tokens), **fields)])
    return prefix_keys


def feed(prefix_keys, start, tokens):
    return prefix_keys.feed(["r"], np.array([len(tokens)]), np.array([start]), np.array(tokens)).tolist()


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
    prefix_keys = admit(TOKENS[:3])
    feed(prefix_keys, 0, TOKENS[:3])
    feed(prefix_keys, 3, [17, 99, 98])
    assert feed(prefix_keys, 4, TOKENS[4:]) == WHOLE[4:]


def test_order_adapter_and_media_change_the_key():
    assert feed(admit(), 0, [9, 5, *TOKENS[2:]])[-1] != WHOLE[-1]
    assert not set(feed(admit(adapter="sql"), 0, TOKENS)) & set(WHOLE)
    cat, dog = (feed(admit(media=[Media(2, name)]), 0, TOKENS) for name in ("cat", "dog"))
    assert cat[:2] == dog[:2] == WHOLE[:2]
    assert not set(cat[2:]) & set(dog[2:])
    assert feed(admit(media=[Media(2, "cat")], cached=4), 4, TOKENS[4:]) == cat[4:]


def test_after_a_lost_step_only_the_prompt_is_known():
    prefix_keys = admit(TOKENS[:3])
    feed(prefix_keys, 0, [*TOKENS[:3], 99, 98])
    prefix_keys.miss_steps()
    assert feed(prefix_keys, 4, [33]) == [0]
    prefix_keys = admit()
    prefix_keys.miss_steps()
    assert feed(prefix_keys, 4, TOKENS[4:]) == WHOLE[4:]


def test_embeddings_and_a_bidirectional_prompt_change_the_first_key():
    def first_key(tokens, **fields):
        request = with_input_digests(NewRequestInputs(NewRequest("r", tokens, len(tokens)), **fields))
        return feed(admit(tokens, media=request.media), 0, tokens)[0]

    assert first_key([1, 2]) == first_key([1, 3])
    assert first_key([1, 2], whole_prompt=True) != first_key([1, 3], whole_prompt=True)
    embeddings = (torch.full((2, 4), x, dtype=torch.bfloat16).view(torch.uint8).numpy() for x in (1, 1, 2))
    keys = [first_key([0, 0], prompt_embeds=each) for each in embeddings]
    assert keys[0] == keys[1] != keys[2]
