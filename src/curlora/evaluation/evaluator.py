"""The log-likelihood of a long text, a window at a time."""

import math
import sys

import numpy as np

from curlora.data.windows import WindowedText
from curlora.model.language_model import LanguageModel
from curlora.model.tensors import DivergedError
from curlora.progress import Advance, ignore
from curlora.store.types import Windows

_LARGEST_LOSS = math.log(sys.float_info.max) / 2  # leaves room for a ratio and its interval


def score_windows(model: LanguageModel, text: WindowedText, advance: Advance = ignore) -> Windows:
    sums, counts = [], []
    with model.eval_mode():
        for window in text:
            log_probs = model.log_probs([window.tokens], [window.scored])
            sums.append(log_probs.cpu().double().sum().item())
            counts.append(window.scored)
            if not -sums[-1] / window.scored < _LARGEST_LOSS:
                raise DivergedError("the perplexity is not finite")
            advance(window.scored)
    return Windows(np.array(sums), np.array(counts))
