"""Findings that need no model: they follow from the data and the settings."""

from tokenizers import Tokenizer

from curlora.data.inputs import Inputs
from curlora.experiment import Experiment
from curlora.records.types import Finding


def check_findings(
    experiment: Experiment, inputs: Inputs, tokenizer: Tokenizer | None, model_limit: int | None
) -> list[Finding]:
    return [
        Finding(
            code="single-class-eval",
            task=name,
            message=f'{name}: all {len(data.eval):,} evaluation rows are "{label}", so always '
            "giving that answer scores 100%. Use `sample: balanced`.",
        )
        for name, data in inputs.tasks.items()
        for label in data.eval.counts
        if len(data.eval.counts) == 1
    ]
