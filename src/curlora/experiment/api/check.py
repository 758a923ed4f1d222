"""`curlora check`: validate an experiment and its data, and try any method of the user's own."""

from curlora.chat.model_tokenizer import ModelTokenizer
from curlora.chat.prompts import Prompts
from curlora.chat.template_fit import TemplateFit
from curlora.config import Experiment
from curlora.config.training import INPUT_SETTINGS
from curlora.data.inputs import DataDir, Inputs, load_inputs, refuse_long_inputs, resolve_data_dir
from curlora.data.model_files import ModelUnavailableError, download_model, find_model
from curlora.errors import WHERE_PATHS_START, InputError
from curlora.experiment.analysis.checks import run_checks
from curlora.experiment.analysis.old_classes import refuse_dropped_classes
from curlora.experiment.analysis.preview import Preview, forecast, preview
from curlora.experiment.fitting import fit_max_new_tokens, fit_to_model


def check_experiment(
    experiment: Experiment, data_dir: DataDir, rows: int = 0, download: bool = False
) -> Preview:
    """Validate an experiment and its data, and return a preview.

    The model is loaded only if a method has code of the user's, which is then tried.

    Args:
        experiment: The resolved experiment.
        data_dir: A folder to read the built-in data sets from, in place of the Hub.
        rows: How many rows of each split the preview shows.
        download: Also download the model, so that later runs need no network.
    """
    for method in experiment.methods:
        if method.start_from and not method.start_from.is_dir():
            raise InputError(
                f"{method.name}: `start_from`: there is no folder {method.start_from}. "
                + WHERE_PATHS_START
            )
    files = None
    notices = []
    expected = None
    try:
        files = find_model(experiment.model, experiment.document.folder, refresh=download)
    except ModelUnavailableError as error:
        if download:
            raise
        notices.append(str(error))
    fitted = fit_to_model(experiment, files)
    experiment = fitted.experiment
    notices += fitted.notices
    inputs = load_inputs(experiment, resolve_data_dir(data_dir), known_classes=fitted.known_classes)
    if files and download:
        download_model(files)
        notices.append("The model and data are on this machine; runs need no network.")
    tokenizer = ModelTokenizer.from_files(files) if files else None
    inputs = fit_max_new_tokens(inputs, tokenizer)
    if files and tokenizer:
        expected = forecast(experiment, inputs, files, tokenizer.raw)
    if tokenizer is None:
        notices.append("Without the model's tokenizer.json, lengths in tokens were not checked.")
    refuse_long_inputs(experiment, inputs, files.max_length if files else None)
    fit = TemplateFit(tokenizer)
    for data in inputs.tasks.values():
        fit.check_task(data)
    for text in inputs.texts.values():
        fit.check_text(text)
    if tokenizer:
        notices += _try_prompts(experiment, inputs, tokenizer)
    refuse_dropped_classes(inputs, experiment.methods)
    findings = run_checks(experiment, inputs, tokenizer)
    users_methods = [method for method in experiment.methods if method.users_classes]
    if users_methods and files:
        from curlora.experiment.runner.trial import try_methods

        notices += try_methods(users_methods, list(experiment.orders[0]), files, inputs)
    elif users_methods:
        notices.append("Without the model, your own code was not tried.")
    return preview(experiment, inputs, findings, notices, rows, expected)


def _try_prompts(experiment: Experiment, inputs: Inputs, tokenizer: ModelTokenizer) -> list[str]:
    """Validate the prompts of each task that is answered in words, and return any notices.

    Raises the `InputError` that a run would raise for a row that cannot be encoded.
    """
    distinct = {}
    for name, data in inputs.tasks.items():
        if data.task.spec.has_answers and not data.task.spec.has_head:
            for method in experiment.methods:
                training = method.training[name]
                input_settings = training.model_dump_json(include=set(INPUT_SETTINGS))
                distinct[name, input_settings] = Prompts(data, training, tokenizer)
    notices = [notice for prompts in distinct.values() for notice in prompts.validate()]
    return list(dict.fromkeys(notices))
