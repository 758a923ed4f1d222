"""Write the chat study's three jobs, from public classification data, to `data` beside this file.

python -m studies.chat.jobs DATA_DIR
"""

import re
import sys
from pathlib import Path

import pandas as pd

from curlora.config.builtin import BUILTIN

WORDS = 20
# A job's data set, its text column, its test split, the request and the form of the reply.
JOBS = {
    "topic": ("ag_news", "text", "test", "File this story.", '{{"topic": "{}"}}'),
    "mood": ("sst2", "sentence", "validation", "Judge this review.", "Verdict: {}"),
    "kind": ("dbpedia", "text", "test", "Tag this entry.", "<kind>{}</kind>"),
}


def opening(text: str) -> str:
    """Return a text's first words, without the markers that some copies of the data have."""
    return " ".join(re.sub(r"(?m)^(Title|Text):", "", text).split()[:WORDS])


def main(data_dir: Path) -> None:
    out = Path(__file__).with_name("data")
    out.mkdir(exist_ok=True)
    for job, (name, column, test, request, form) in JOBS.items():
        words = BUILTIN[name].words or BUILTIN[name].task["labels"]
        for role, split in (("train", "train"), ("test", test)):
            rows = pd.read_parquet(data_dir / name / f"{split}.parquet")
            chats = {
                "prompt": [f"{request}\n{opening(text)}" for text in rows[column]],
                "completion": [form.format(words[label]) for label in rows["label"]],
            }
            pd.DataFrame(chats).to_json(out / f"{job}-{role}.jsonl", orient="records", lines=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
