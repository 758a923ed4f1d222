"""`curlora check`."""

from typing import Annotated

from typer import Option

from curlora.cli.options import Assignments, DataDir, ExperimentName, Methods, Model, Seeds


def check(
    experiment: ExperimentName,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    rows: Annotated[int, Option(min=0, metavar="N", help="Show each split's first rows.")] = 0,
    download: Annotated[
        bool, Option("--download", help="Also fetch the weights, for machines that are offline.")
    ] = False,
    model: Model = None,
    methods: Methods = None,
    seeds: Seeds = None,
    data_dir: DataDir = None,
    assignments: Assignments = None,
) -> None:
    """Validate an experiment and show its data as read, without loading a model."""
    import json

    from curlora.api.check import check_experiment
    from curlora.config import load_experiment
    from curlora.config.overrides import parse_assignments
    from curlora.data.inputs import resolve_data_dir
    from curlora.report.console import stdout
    from curlora.report.preview import print_preview

    overrides = parse_assignments(assignments or ())
    loaded = load_experiment(
        experiment, model=model, methods=methods or (), seeds=seeds or (), overrides=overrides
    )
    preview = check_experiment(loaded, resolve_data_dir(data_dir), rows, download)
    if as_json:
        print(json.dumps(preview.model_dump(mode="json"), indent=1))
    else:
        print_preview(stdout(), preview)
