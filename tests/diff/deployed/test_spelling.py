"""A server's tokens are found by their text, also in a SentencePiece vocabulary."""

import pytest
from tokenizers import Tokenizer, decoders, models

from curlora.targets.servers.completions import Token
from curlora.targets.servers.spelling import Spelling
from curlora.targets.top_tokens import UNKNOWN

PIECES = ["a", "\n", "<0x0A>", "<0x41>", "A", "▁the", "the", "<0xE8>", "这"]


@pytest.mark.parametrize(
    ("token", "piece"),
    [
        (Token("\n", 0), "\n"),
        (Token("A", 0), "A"),
        (Token(" the", 0), "▁the"),
        (Token("the", 0), "the"),
        (Token("▁the", 0, 5), "▁the"),
        (Token("这", 0, 7), None),  # llama-server gives a character's last byte its whole text
        (Token("\ufffd", 0), None),
    ],
)
def test_a_tokens_id_is_found(token, piece):
    tokenizer = Tokenizer(models.BPE({p: n for n, p in enumerate(PIECES)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    assert Spelling(tokenizer).id_of(token) == (PIECES.index(piece) if piece else UNKNOWN)
