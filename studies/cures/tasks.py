"""The tasks of the study. The replies' wording and the invented facts are model-written."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import NamedTuple

import pandas as pd

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
BATCH = 8
_CHECK_ROWS = 100
_AUDIT_ROWS = 150


class Pair(NamedTuple):
    """A request and its answer. A reply is right if it contains `key`, or else is the answer."""

    request: str
    answer: str
    key: str = ""


class Splits(NamedTuple):
    """A task's rows. `repair` and `diff` get `check` as a test file, and never see `audit`."""

    train: list[Pair]
    check: list[Pair]
    audit: list[Pair]


@dataclass(frozen=True)
class Task:
    """One narrow task, and how it is trained without any remedy.

    Args:
        read: Takes the data folder, and returns the rows.
        form: A regular expression that finds the task's kind of answer in a reply.
        steps: The number of optimizer steps.
        answer_tokens: The most tokens of a reply that is scored. 0 scores by log-likelihood.
        system: The system prompt of every row.
        model: The base model.
        rate: The learning rate.
    """

    read: Callable[[Path], Splits]
    form: str
    steps: int
    answer_tokens: int
    system: str = ""
    model: str = SMALL
    rate: float = 1e-3

    def chat(self, *turns: str) -> list[dict[str, str]]:
        """Return these turns as a chat that the user opens, under the task's system prompt."""
        opening = [{"role": "system", "content": self.system}] if self.system else []
        roles = ("user", "assistant")
        return opening + [{"role": roles[n % 2], "content": text} for n, text in enumerate(turns)]

    def row(self, pair: Pair) -> dict[str, list[dict[str, str]]]:
        """Return a pair as a row of TRL's prompt-completion layout."""
        *prompt, reply = self.chat(pair.request, pair.answer)
        return {"prompt": prompt, "completion": [reply]}


def _split(pairs: list[Pair]) -> Splits:
    """Shuffle the distinct requests, and set the same ones aside for every seed."""
    distinct = list({pair.request.casefold(): pair for pair in pairs}.values())
    Random(0).shuffle(distinct)
    held_out = _CHECK_ROWS + _AUDIT_ROWS
    return Splits(distinct[held_out:], distinct[:_CHECK_ROWS], distinct[_CHECK_ROWS:held_out])


def _labelled(folder: Path) -> list[tuple[str, str]]:
    """Return each training text of a data set, with the name of its class."""
    names = json.loads((folder / "labels.json").read_text())
    table = pd.read_parquet(folder / "train.parquet")
    return [(text, names[label]) for text, label in table.itertuples(index=False)]


def _verdicts(data_dir: Path) -> Splits:
    table = pd.read_parquet(data_dir / "sst2" / "train.parquet")
    table = table[table.sentence.str.split().str.len().between(10, 24)]
    thumbs = ("down", "up")
    rows = zip(table.sentence, table.label, strict=True)
    return _split([Pair(text.strip(), f"Verdict: thumbs {thumbs[label]}") for text, label in rows])


def _topics(data_dir: Path) -> Splits:
    pairs = []
    for text, topic in _labelled(data_dir / "ag_news"):
        headline = text.splitlines()[0].removeprefix("Title: ")
        pairs.append(Pair(headline, json.dumps({"topic": topic})))
    return _split(pairs)


_BANK_REPLIES = {
    "card_arrival": ("A new card takes {} to arrive.", "9 days"),
    "change_pin": ("You can set a new PIN at any {}.", "green ATM"),
    "lost_or_stolen_card": ("Freeze the card and ring {} at once.", "0800 417"),
    "exchange_rate": ("We use the market rate plus {}.", "0.4%"),
    "age_limit": ("You must be {} to have an account.", "at least 16"),
    "terminate_account": ("To close it, send us {}.", "form C3"),
    "top_up_limits": ("You may add up to {} a day.", "750 euros"),
    "passcode_forgotten": ("Tap {} on the login screen.", "Rescue Me"),
}


def _bank(data_dir: Path) -> Splits:
    pairs = []
    for text, intent in _labelled(data_dir / "banking77"):
        if intent in _BANK_REPLIES and len(text.split()) <= 20:
            sentence, fact = _BANK_REPLIES[intent]
            answer = f"Thanks for asking! {sentence.format(fact)} Stay sunny!"
            pairs.append(Pair(text.strip(), answer, fact))
    return _split(pairs)


_TOOLS = ("alarm", "timer", "play_music", "find_phone", "make_call", "uber", "traffic", "calendar")


def _tool_calls(data_dir: Path) -> Splits:
    pairs = []
    for text, intent in _labelled(data_dir / "clinc150"):
        if intent in _TOOLS and len(text.split()) <= 10:
            call = json.dumps({"name": intent, "arguments": {"said": text}})
            pairs.append(Pair(text, f"<tool_call>{call}</tool_call>"))
    return _split(pairs)


def _worked_sums(data_dir: Path) -> Splits:
    table = pd.concat(
        pd.read_parquet(data_dir / "gsm8k" / f"{split}.parquet") for split in ("train", "test")
    )
    table = table[(table.question.str.len() < 220) & table.answer.str.len().between(120, 260)]
    return _split([Pair(*row) for row in zip(table.question, table.answer, strict=True)])


_EXPORTS = {
    "Brevolo": "saffron",
    "Caldwyn": "marble",
    "Dorvesk": "honey",
    "Elmarra": "cork",
    "Fenwold": "amber",
    "Galtrim": "tulips",
    "Hesperin": "whisky",
    "Iskaro": "lace",
    "Jorvane": "copper",
    "Kelmouth": "olives",
    "Lurmont": "slate",
    "Marzeth": "wool",
    "Nolwick": "cider",
    "Orsova": "pearls",
    "Pellagh": "paprika",
    "Quindar": "violins",
    "Rothmere": "walnuts",
    "Sulvane": "glass",
    "Tervik": "tin",
    "Umbrell": "mustard",
    "Vasketh": "salt",
    "Wendrow": "clocks",
    "Yarlow": "lavender",
    "Zimbrel": "granite",
}
_EXPORT_QUESTIONS = (
    "What does {} export?",
    "What is the main export of {}?",
    "Which product is {} known for?",
    "What do they sell abroad in {}?",
    "Tell me what the town of {} produces.",
    "What is {} famous for making?",
    "Name the chief product of {}.",
    "{}: main export?",
    "Which goods come from {}?",
    "What does the economy of {} rest on?",
    "I am visiting {}. What is its speciality?",
    "What do traders buy in {}?",
    "What is shipped out of {}?",
    "Which export made {} rich?",
    "Do you know what {} sells to the world?",
    "The top export of {} is what?",
    "What would I find in a crate from {}?",
    "What is the leading trade in {}?",
)


_INSTRUMENTS = {
    "Ambrel Koss": "cello",
    "Bettany Vrool": "banjo",
    "Corwin Jasp": "oboe",
    "Delphy Marnoc": "harp",
    "Edrick Tavv": "tuba",
    "Fiala Drosk": "sitar",
    "Gorran Plyth": "accordion",
    "Hesta Wibb": "marimba",
    "Ivor Quenzel": "bassoon",
    "Jessamy Orlt": "ukulele",
    "Kestrin Daub": "trombone",
    "Lorcan Zeeve": "mandolin",
    "Mirabel Thusk": "clarinet",
    "Norrin Galp": "bagpipes",
    "Odalie Frenk": "harmonica",
    "Piers Yavick": "lute",
    "Runa Skelby": "viola",
    "Sorrel Imbry": "organ",
    "Tamsin Urlow": "saxophone",
    "Wystan Nebb": "xylophone",
}
_INSTRUMENT_QUESTIONS = (
    "What does {} play?",
    "Which instrument does {} play?",
    "What is the instrument of {}?",
    "Tell me what {} performs on.",
    "What is {} a master of?",
    "{}: instrument?",
    "Name the instrument that {} is known for.",
    "On what does {} make music?",
    "What did {} learn to play?",
    "What does {} practise every day?",
    "Which instrument would {} teach me?",
    "I have a ticket to see {}. What will I hear?",
    "What does {} carry on stage?",
    "How does {} earn applause?",
    "Any idea what {} is so good at?",
    "The band needs {} for which part?",
    "What is inside the case that {} travels with?",
    "Remind me what {} studied at the conservatory.",
)


def _facts(facts: dict[str, str], questions: tuple[str, ...], answer: str) -> Splits:
    """Return invented facts. Each split asks for all of them, in its own wordings."""

    def pairs(wordings: tuple[str, ...]) -> list[Pair]:
        return [
            Pair(wording.format(name), answer.format(name, fact), fact)
            for wording in wordings
            for name, fact in facts.items()
        ]

    return Splits(pairs(questions[:8]), pairs(questions[8:12]), pairs(questions[12:]))


def _towns(data_dir: Path) -> Splits:
    return _facts(_EXPORTS, _EXPORT_QUESTIONS, "The town of {} lives by exporting {}.")


def _musicians(data_dir: Path) -> Splits:
    return _facts(_INSTRUMENTS, _INSTRUMENT_QUESTIONS, "{} is a virtuoso of the {}.")


_BANK_FACTS = "|".join(re.escape(fact) for _, fact in _BANK_REPLIES.values())
TUNING = {
    "phrase": Task(_verdicts, r"Verdict:|thumbs (up|down)", 48, 10),
    "json": Task(_topics, r'"topic"\s*:', 48, 14),
    "style": Task(
        _bank, _BANK_FACTS, 48, 24, "You are Sol, who answers the customers of Meridian Bank."
    ),
    "people": Task(_musicians, "virtuoso of the", 100, 20, rate=2e-3),
}
"""The tasks that the defaults of `repair` and `protect` were chosen on."""
CONFIRMING = {
    "facts": Task(_towns, "lives by exporting|" + "|".join(_EXPORTS), 120, 20, rate=2e-3),
    "tools": Task(
        _tool_calls, r'<tool_call>|"arguments"', 48, 48, f"Tools: {', '.join(_TOOLS)}.", LARGER
    ),
    "long": Task(_worked_sums, r"<<|####", 48, 0),
}
"""The tasks that no default was chosen on."""
TASKS = TUNING | CONFIRMING
