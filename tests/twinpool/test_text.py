import random

import pytest
import transformers
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers

from twinpool.text.stream import Detokenizer, StopStrings
from twinpool.text.tokenizer import Tokenizer

TEXTS = ["def f():\n    return a  b", "a 👩‍👩‍👧 𠮷野家 鑫龘 é a", "a \ufffd b"]


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """Llama 2's kind: spaces are part of pieces, the first is dropped, and the rest falls to bytes."""
    pieces = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁▁", "▁a", "▁b"]
    merges = [("▁", "a"), ("▁", "b"), ("▁", "▁")]
    backend = Backend(models.BPE({piece: id for id, piece in enumerate(pieces)}, merges, byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    folder = tmp_path_factory.mktemp("sentencepiece")
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(folder)
    (folder / "generation_config.json").write_text('{"eos_token_id": [5, 6]}')
    return Tokenizer(folder)


@pytest.fixture(params=["smol_tokenizer", "sentencepiece"])
def tokenizer(request):
    return request.getfixturevalue(request.param)


def deltas(tokenizer, prompt, output):
    detokenizer = Detokenizer(tokenizer.decode, prompt, tokenizer.standalone_texts)
    return [*map(detokenizer.add, output), detokenizer.flush()]


@pytest.mark.parametrize("text", TEXTS)
def test_prompt_and_completion_read_as_all_the_ids_together(tokenizer, text):
    ids = tokenizer.encode(text, False)
    assert b"".join(map(tokenizer.token_bytes, ids)).decode().strip() == text
    for cut in range(1, len(ids)):
        if text.startswith(prompt := tokenizer.decode(ids[:cut])):
            assert prompt + "".join(deltas(tokenizer, ids[:cut], ids[cut:])) == text


def test_an_answer_that_ends_inside_a_character_keeps_what_came_before(tokenizer):
    prompt, output = tokenizer.encode("a", False), tokenizer.encode("a 𠮷𠮷", False)[1:-1]
    *sent, last = deltas(tokenizer, prompt, output)
    assert "".join(sent) == " 𠮷" and set(last) == {"\ufffd"}


def test_special_tokens_have_no_text_and_cost_no_space(sentencepiece):
    a, b = sentencepiece.encode("a b", False)
    assert "".join(deltas(sentencepiece, [a], [*[1] * 20, b])) == " b"


def test_random_tokens_stream_as_they_decode(smol_tokenizer):
    rng = random.Random(0)
    for _ in range(300):
        ids = [rng.randrange(rng.choice([300, 49152 + 10])) for _ in range(20)]
        assert "".join(deltas(smol_tokenizer, [1000], ids)) == smol_tokenizer.decode(ids)


@pytest.mark.parametrize(
    ("stops", "pieces", "sent", "matched"),
    [
        (["lo wo"], ["Hel", "lo", " wor", "ld"], ["He", "l", ""], True),
        (["lo wo"], ["Hello", " w", "all"], ["Hel", "", "lo wal", "l"], False),
        (["aab"], ["aa", "a", "b"], ["", "a", ""], True),
        (["abcd", "c"], ["abcd"], ["ab"], True),
        ([], ["a", "b"], ["a", "b", ""], False),
    ],
)
def test_no_part_of_a_stop_string_is_sent_and_a_near_miss_is(stops, pieces, sent, matched):
    matcher, seen = StopStrings(stops), []
    for piece in pieces:
        if not matcher.matched:
            seen.append(matcher.add(piece))
    assert (seen if matched else [*seen, matcher.flush()], matcher.matched) == (sent, matched)


def test_end_tokens_come_from_every_file_that_names_one(sentencepiece):
    assert sentencepiece.eos_token_ids == (1, 5, 6)
