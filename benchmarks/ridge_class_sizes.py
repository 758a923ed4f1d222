"""Measure what `ridge` gives to classes of different sizes, on Banking77's training rows alone.

A fifth of each class is held out. Then a quarter of the classes keep only a few of their rows.

python benchmarks/ridge_class_sizes.py DATA_DIR
"""

import sys
from pathlib import Path

import pandas as pd
import torch

from curlora.config import ModelSettings
from curlora.config.methods import RIDGE_FEATURES
from curlora.data.model_files import find_model
from curlora.model.loading import load_model
from curlora.model.ridge import RidgeHead

table = pd.read_parquet(Path(sys.argv[1], "banking77/train.parquet")).sample(frac=1, random_state=0)
table = table.reset_index(drop=True).assign(name=lambda rows: rows.label.astype(str))
files = find_model(ModelSettings(name="sentence-transformers/all-MiniLM-L6-v2"), Path())
model = load_model(files, torch.device("cpu"), "float32")
tokens = model.tokenizer(table.text.tolist())["input_ids"]
with model.eval_mode():
    states = torch.cat([model.features(tokens[n : n + 256]) for n in range(0, len(tokens), 256)])

place, is_small = table.groupby("label").cumcount(), table.label % 4 == 0
held_out = table[place % 5 == 0]
print("| rows of a small class | its recall | recall of the others |\n|---:|---:|---:|")
for most in (len(table), 40, 20, 10, 5, 1):
    rest = table[place % 5 != 0]
    rows = rest[~is_small[rest.index] | (rest.groupby("label").cumcount() < most)]
    head = RidgeHead.empty(model.width, RIDGE_FEATURES, torch.Generator().manual_seed(0))
    head = head.add(states[rows.index], rows.name.tolist(), [*map(str, range(77))], rows.index)
    head.solve()
    is_right = held_out.label == head(states[held_out.index]).argmax(1).numpy()
    recall = is_right.groupby(held_out.label).mean()
    small, others = (recall[(recall.index % 4 == 0) == side].mean() for side in (True, False))
    size = is_small[rows.index].sum() / 20
    print(f"| {size:.0f} | {small:.2f} | {others:.2f} |", flush=True)
