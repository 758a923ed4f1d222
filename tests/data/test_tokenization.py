"""Tokenizing and truncating examples."""

import pytest

from curlora.config import TrainingConfig
from curlora.data.examples import Example
from curlora.data.tokenization import encode_examples, plain_text_tokenizer
from curlora.errors import InputError
from tests.support import tiny_tokenizer


def encoded(*texts, bos=False, **training):
    tokenizer = tiny_tokenizer(bos=bos)
    example = Example("0", texts, "good", "rows.csv, line 7")
    [row] = encode_examples(
        plain_text_tokenizer(tokenizer.backend_tokenizer), [example], TrainingConfig(**training)
    )
    return tokenizer.decode(row.tokens), row


def test_space_around_a_text_is_stripped_unless_asked_otherwise():
    assert encoded(" the cat \n")[0] == "the cat"
    assert encoded("the cat ", strip_text=False)[0] == "the cat "


def test_a_pair_is_joined_by_a_newline_or_by_the_tokenizer():
    assert encoded("the cat", "a dog")[0] == "the cat\na dog"
    assert encoded("the cat", "a dog", bos=True, pair_separator=None)[0] == "<bos>the cat<bos>a dog"


@pytest.mark.parametrize(
    ("texts", "settings", "expected"),
    [
        (["cat " * 50, "a dog"], {}, "cat cat cat cat\na dog"),
        (["a dog", "cat " * 50], {}, "a dog\ncat cat cat cat"),
        (["cat " * 50, "dog " * 50], {}, "cat cat cat\ndog dog dog"),
        (
            ["cat " * 50, "a dog"],
            {"pair_separator": None, "bos": True},
            "<bos>cat cat cat<bos>a dog",
        ),
        (["cat " * 50], {"bos": True}, "<bos>cat cat cat cat cat cat"),
    ],
)
def test_both_texts_of_a_long_pair_survive(texts, settings, expected):
    text, row = encoded(*texts, max_length=7, **settings)
    assert (text, len(row.tokens), row.truncated) == (expected, 7, True)


def test_a_special_tokens_spelling_stays_text():
    text, row = encoded("the <eos> cat")
    assert text == "the <eos> cat"
    assert 0 not in row.tokens


@pytest.mark.parametrize("bos", [False, True])
def test_a_text_with_no_tokens_is_refused_with_its_line(bos):
    with pytest.raises(InputError, match=r"rows\.csv, line 7: the text has no tokens"):
        encoded("  ", bos=bos)
