"""`curlora check`: validate an experiment and its data, without loading a model."""

from curlora.analysis.checks import run_checks
from curlora.analysis.preview import Preview, forecast, preview
from curlora.config import Experiment
from curlora.data.inputs import DataDir, load_inputs, refuse_long_inputs, resolve_data_dir
from curlora.data.model_files import ModelUnavailableError, download_model, find_model
from curlora.errors import WHERE_PATHS_START, InputError


def check_experiment(
    experiment: Experiment, data_dir: DataDir, rows: int = 0, download: bool = False
) -> Preview:
    """Read the data, and return a preview with `rows` rows of each split."""
    for method in experiment.methods:
        if method.start_from and not method.start_from.is_dir():
            raise InputError(
                f"{method.name}: `start_from`: there is no folder {method.start_from}. "
                + WHERE_PATHS_START
            )
    inputs = load_inputs(experiment, resolve_data_dir(data_dir))
    notices, expected = [], None
    try:
        files = find_model(experiment.model, experiment.document.folder, refresh=download)
        if download:
            download_model(files)
            notices.append("The model and data are on this machine; runs need no network.")
        tokenizer, limit = files.tokenizer(), files.max_length
        expected = forecast(experiment, inputs, files, tokenizer) if tokenizer else None
    except ModelUnavailableError as error:
        if download:
            raise
        tokenizer, limit = None, None
        notices.append(str(error))
    if tokenizer is None:
        notices.append("Without the model's tokenizer.json, lengths in tokens were not checked.")
    refuse_long_inputs(experiment, inputs, limit)
    findings = run_checks(experiment, inputs, tokenizer, limit)
    return preview(experiment, inputs, findings, notices, rows, expected)
