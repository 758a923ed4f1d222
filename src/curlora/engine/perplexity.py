"""The log-likelihood of a long text, a window at a time."""

import math
import sys

import numpy as np

from curlora.data.windows import WindowedText
from curlora.engine.failures import DivergedError
from curlora.engine.language_model import LanguageModel
from curlora.progress import Advance, ignore
from curlora.records.types import Windows

_LARGEST_LOSS = math.log(sys.float_info.max) / 2  # leaves room for a ratio and its interval


def score_windows(model: LanguageModel, text: WindowedText, advance: Advance = ignore) -> Windows:
    sums, counts = [], []
    with model.scoring():
        for window in text:
            log_probs = model.log_probs([window.tokens], [window.scored])
            sums.append(log_probs.cpu().double().sum().item())
            counts.append(window.scored)
            if not -sums[-1] / window.scored < _LARGEST_LOSS:
                raise DivergedError("the perplexity is not finite")
            advance(window.scored)
    return Windows(np.array(sums), np.array(counts))
