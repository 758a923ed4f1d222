"""Turn the tokens that a server names by their text into the reference's token ids."""

from collections.abc import Sequence

import torch
from tokenizers import Tokenizer

from curlora.chat.dialogue import Request
from curlora.targets.servers.completions import Completion, Position, Token
from curlora.targets.top_tokens import UNKNOWN, TopTokens

_PART_OF_A_CHARACTER = "\ufffd"


class Spelling:
    """Finds a token's id by its text, which is the one thing that every server gives.

    Args:
        tokenizer: The reference's tokenizer.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        # SentencePiece drops the space that starts a text, so each token is decoded after another.
        first = tokenizer.encode("a", add_special_tokens=False).ids[-1]
        skipped = len(tokenizer.decode([first]))
        pairs = [[first, token] for token in range(tokenizer.get_vocab_size())]
        decoded = tokenizer.decode_batch(pairs, skip_special_tokens=False)
        self._texts = [text[skipped:] for text in decoded]
        self._pieces = [tokenizer.id_to_token(token) for token in range(len(self._texts))]
        self._ids: dict[str, int] = {}
        for token, text in enumerate(self._texts):
            # SentencePiece also has a token for each byte, which a model only falls back on.
            if text not in self._ids or not str(self._pieces[token]).startswith("<0x"):
                self._ids[text] = token

    def id_of(self, token: Token) -> int:
        """Return the id of a server's token, or `UNKNOWN` if no single token is spelled so."""
        if token.id is not None and 0 <= token.id < len(self._texts):
            own_text = self._texts[token.id]
            if _PART_OF_A_CHARACTER in own_text:
                return UNKNOWN
            # llama-server gives a special token no text, and MLX-LM gives the vocabulary's piece.
            if token.text in ("", own_text, self._pieces[token.id]):
                return token.id
        if not token.text or _PART_OF_A_CHARACTER in token.text:
            return UNKNOWN
        return self._ids.get(token.text, UNKNOWN)

    def top_tokens(
        self, requests: Sequence[Request], completions: Sequence[Completion], k: int
    ) -> TopTokens:
        """Return the tokens that a server listed along its own replies.

        A reply is measured up to its first token that is only a part of a character. Servers leave
        such tokens out, or garble them, so what the model read after that is not known.

        Args:
            requests: What the server was asked.
            completions: Its answers.
            k: The most tokens to keep at each position.
        """
        sequences, last = [], []
        listed: list[list[tuple[int, float]]] = []
        for request, completion in zip(requests, completions, strict=True):
            written = []
            for position in completion.positions:
                token = self.id_of(position.written)
                if token == UNKNOWN:
                    break
                written.append(token)
                listed.append(self._listed(position, k))
            sequences.append(request.tokens + written[:-1])
            last.append(len(written))
        table = torch.tensor(listed, dtype=torch.float64).reshape(-1, k, 2)
        return TopTokens(sequences, last, table[..., 0].long(), table[..., 1])

    def _listed(self, position: Position, k: int) -> list[tuple[int, float]]:
        """Return `k` pairs of an id and its log-probability, with no id twice."""
        found: dict[int, float] = {}
        for token in sorted(position.top, key=lambda token: -token.logprob):
            found.setdefault(self.id_of(token), token.logprob)
        found.pop(UNKNOWN, None)
        return [*found.items(), *[(UNKNOWN, 0.0)] * k][:k]
