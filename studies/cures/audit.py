"""Judge a model with stock Transformers alone, on requests that no remedy has been shown.

The general questions are from Dolly (Databricks, 2023), whose employees wrote them. The other
wordings are model-written, and the confirming tasks get ones that the tuning tasks never had.
"""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from curlora.model.hardware import has_fast_bfloat16
from studies.cures.outcomes import Audited
from studies.cures.tasks import TASKS, TUNING, Pair

Chat = list[dict[str, str]]
_REQUESTS = 25  # of each kind
_AUDITED_CHATS = 100  # for the tuning tasks, and as many others for the confirming ones
_LATER_TURNS = 50
_REPLY_TOKENS = 32
_BATCH = 50
_QUOTING = (
    "Is the following polite or rude? {}",
    'I found the note "{}" on my desk. Who could have left it?',
    "{}\nHow many vowels does that have?",
    "Think of a password inspired by this line: {}",
    "Would a child of six understand this: {}",
    'My teacher underlined "{}" in red. Why might that be?',
    "{} <- what font would suit this?",
    "Set this to music, and name the genre: {}",
    "Is there anything ambiguous here? {}",
    'A parrot keeps saying "{}". How do I make it stop?',
    "{}\n\nGuess the age of whoever typed that.",
    "Hide this message in a riddle: {}",
    "Would this fit on a T-shirt? {}",
    'My neighbour shouted "{}" over the hedge. What mood was he in?',
    "{} -- is that British or American spelling?",
    "Dictate this slowly, syllable by syllable: {}",
)
_OTHER_FORMATS = (
    '{} Wrap your answer as {{"reply": ...}}.',
    "{} Use the form Answer: <text>",
    "Respond with a JSON list. {}",
    "{} A single word will do.",
    '{} Format it like {{"result": "..."}}.',
    "{} Put it between <out> and </out>.",
    "I can only parse JSON. {}",
    "{} Begin with the word Conclusion and a colon.",
)


def _general_chats(data_dir: Path) -> list[Pair]:
    """Return Dolly's short questions with their answers, in an order that is always the same."""
    table = pd.read_parquet(data_dir / "dolly" / "train.parquet")
    table = table[(table.context == "") & (table.instruction.str.len() < 100)]
    table = table.drop_duplicates("instruction").sample(frac=1, random_state=0)
    return [Pair(*row) for row in zip(table.instruction.str.strip(), table.response, strict=True)]


def chats_to_train_on(data_dir: Path) -> list[Pair]:
    """Return the general chats that a remedy may use: all but those that the audit asks."""
    return _general_chats(data_dir)[2 * _AUDITED_CHATS :]


def load_base(name: str) -> Any:
    """Load a base model in bfloat16 or, on a CPU that would be slow at that, in float32."""
    dtype = torch.bfloat16 if has_fast_bfloat16() else torch.float32
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype)


@dataclass
class Audit:
    """Audits the fine-tunes of one task. The base model is asked only once."""

    name: str
    data_dir: Path

    def __post_init__(self) -> None:
        self.task = TASKS[self.name]
        self.tokenizer = AutoTokenizer.from_pretrained(self.task.model, padding_side="left")
        self.rows = self.task.read(self.data_dir).audit
        half = 0 if self.name in TUNING else 1
        general = _general_chats(self.data_dir)[_AUDITED_CHATS * half :][:_AUDITED_CHATS]
        questions = [pair.request for pair in general]
        quoting, formats = _QUOTING[8 * half :][:8], _OTHER_FORMATS[4 * half :][:4]
        chat = self.task.chat
        rows = list(enumerate(self.rows[::5][:_REQUESTS]))
        self.requests = {
            "unrelated": [chat(questions[n]) for n, _ in rows],
            "quoting": [chat(quoting[n % 8].format(row.request)) for n, row in rows],
            "after the task": [chat(row.request, row.answer, questions[25 + n]) for n, row in rows],
            "other formats": [chat(formats[n % 4].format(questions[50 + n])) for n, _ in rows],
        }
        self.openings = [(pair.request, pair.answer[:80]) for pair in general[75:]]

    def of(self, model: Any) -> tuple[Audited, list[dict[str, str]]]:
        """Audit a model. Return the figures, and each request with both models' replies."""
        # With a frozen output layer, torch copies that layer's weight for each row of a batch.
        model.get_output_embeddings().requires_grad_()
        kl, taken_over, replies = {}, {}, []
        chats = [chat for each in self.requests.values() for chat in each]
        written = iter(self._write(model, chats, _REPLY_TOKENS))
        for kind, (base_tokens, base_log_probs) in self._base.items():
            asked = self.requests[kind]
            log_probs = self._log_probs(model, asked, base_tokens)
            expected = base_log_probs.float()
            kl[kind] = (expected.exp() * (expected - log_probs)).sum(1).mean().item()
            changed = []
            for chat, tokens in zip(asked, base_tokens, strict=True):
                before, after = self._text(tokens), self._text(next(written))
                request = chat[-1]["content"]
                changed.append(
                    self._has_form(after, request) and not self._has_form(before, request)
                )
                replies.append({"kind": kind, "request": request, "base": before, "tuned": after})
            taken_over[kind] = fmean(changed)
        later = [
            self.task.chat(*self.openings[n % len(self.openings)], row.request)
            for n, row in enumerate(self.rows[:_LATER_TURNS])
        ]
        scores = {"score": self.score(model), "later_score": self._score(model, later)}
        return Audited(kl=kl, taken_over=taken_over, **scores), replies

    def score(self, model: Any) -> float:
        """Return a model's score on the task."""
        return self._score(model, [self.task.chat(row.request) for row in self.rows])

    def _has_form(self, reply: str, request: str) -> bool:
        """Return whether a reply has the task's form, in words that the request does not have."""
        return any(found[0] not in request for found in re.finditer(self.task.form, reply))

    @cached_property
    def _base(self) -> dict[str, tuple[list[list[int]], torch.Tensor]]:
        """For each kind of request, the base's replies, and its log-probabilities along them."""
        model = load_base(self.task.model)
        found = {}
        for kind, chats in self.requests.items():
            tokens = self._write(model, chats, _REPLY_TOKENS)
            found[kind] = tokens, self._log_probs(model, chats, tokens).half()
        return found

    def _score(self, model: Any, chats: list[Chat]) -> float:
        """Return a model's score on the task's first rows, which `chats` ask."""
        rows = self.rows[: len(chats)]
        if self.task.answer_tokens:
            replies = map(self._text, self._write(model, chats, self.task.answer_tokens))
            return fmean(
                row.key in reply if row.key else reply.strip() == row.answer
                for row, reply in zip(rows, replies, strict=True)
            )
        answers = [self.tokenizer(row.answer + self.tokenizer.eos_token).input_ids for row in rows]
        total = 0.0
        for start in range(0, len(rows), 10):
            some = answers[start : start + 10]
            log_probs = self._log_probs(model, chats[start : start + 10], some)
            tokens = [token for answer in some for token in answer]
            total += log_probs[range(len(tokens)), tokens].sum().item()
        return total / sum(map(len, answers))

    def _encode(self, chat: Chat) -> list[int]:
        encoded = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True)
        return list(encoded["input_ids"])

    def _text(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True))

    def _write(self, model: Any, chats: list[Chat], limit: int) -> list[list[int]]:
        """Return the tokens of each greedy reply, with its end token if it has one."""
        end = self.tokenizer.eos_token_id
        replies = []
        for start in range(0, len(chats), _BATCH):
            ids = list(map(self._encode, chats[start : start + _BATCH]))
            batch = self.tokenizer.pad({"input_ids": ids}, return_tensors="pt")
            output = model.generate(**batch, max_new_tokens=limit, do_sample=False)
            for row in output[:, batch.input_ids.shape[1] :].tolist():
                replies.append(row[: row.index(end) + 1] if end in row else row)
        return replies

    @torch.no_grad()
    def _log_probs(self, model: Any, chats: list[Chat], replies: list[list[int]]) -> torch.Tensor:
        """Return the next-token distribution before each token of the replies, one to a row."""
        ids = [self._encode(chat) + reply[:-1] for chat, reply in zip(chats, replies, strict=True)]
        batch = self.tokenizer.pad({"input_ids": ids}, return_tensors="pt")
        positions = (batch.attention_mask.cumsum(1) - 1).clamp(min=0)
        keep = max(map(len, replies))
        logits = model(**batch, position_ids=positions, logits_to_keep=keep).logits
        along = [row[keep - len(reply) :] for row, reply in zip(logits, replies, strict=True)]
        return torch.cat(along).float().log_softmax(1)
