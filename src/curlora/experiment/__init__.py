"""The validated experiment, the presets, and their expansion into runs."""

from curlora.experiment.methods import CONTROLS, Method
from curlora.experiment.perplexity import Perplexity
from curlora.experiment.plan import Experiment, ExperimentSource, Run, file_name, load_experiment
from curlora.experiment.schema import ModelSettings
from curlora.experiment.sources import RowSource, Source
from curlora.experiment.tasks import Task
from curlora.experiment.training import Training

__all__ = [
    "CONTROLS",
    "Experiment",
    "ExperimentSource",
    "Method",
    "ModelSettings",
    "Perplexity",
    "RowSource",
    "Run",
    "Source",
    "Task",
    "Training",
    "file_name",
    "load_experiment",
]
