import re

from tests.analysis.synthetic import two_tasks
from tests.report.rendering import as_text, report_on


def test_a_rise_that_only_the_correction_doubts_is_not_called_no_change():
    # On these logarithms t is 5.4 with 2 degrees of freedom: p is 0.03, and 0.1 for three methods.
    ends = {"lora": (1.43, 1.63, 1.96), "a": (0.99, 1, 1.02), "b": (0.98, 1, 1.01)}
    runs = [
        two_tasks(name, 0.7, 0.7, perplexity=(40, 40 * ratio), seed=seed)
        for name, ratios in ends.items()
        for seed, ratio in enumerate(ratios)
    ]
    lora, other, *_ = as_text(report_on(*runs)).split("\n\n")
    assert re.search("Perplexity may have risen from 40.00 to 66.37 .*before correction", lora)
    assert "no detectable change" in other
    assert "no detectable change" not in lora
