"""The commands for a fine-tune that was made elsewhere."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Exit, Option

import curlora
from curlora.cli import options
from curlora.runtime import runtime

Base = Annotated[
    str | None,
    Option(metavar="MODEL", help="What it was tuned from. By default the one that it records."),
]
Tasks = Annotated[
    list[Path] | None,
    Option("--task", metavar="FILE", help="The task that it was tuned for. Repeatable."),
]
System = Annotated[
    str | None,
    Option(metavar="TEXT", help="The system prompt that it is used under. By default the task's."),
]
_LOADING = "Loading the model"
DtypeOption = Annotated[
    Literal["auto", "float32", "bfloat16", "float16", "bfloat16-mixed"],
    Option(help="The precision. By default float32 on a CPU.", rich_help_panel=_LOADING),
]
QuantizeOption = Annotated[
    Literal["auto", "none", "4bit", "fp4", "8bit"],
    Option(
        help="Quantise the base under an adapter. By default as in training, if its folder says.",
        rich_help_panel=_LOADING,
    ),
]
DeviceMapOption = Annotated[
    Literal["auto", "balanced", "sequential"] | None,
    Option(help="Spread the model over several GPUs.", rich_help_panel=_LOADING),
]
TrustRemoteCode = Annotated[
    bool,
    Option("--trust-remote-code", help="Run the model's own code.", rich_help_panel=_LOADING),
]
TemplateArguments = Annotated[
    list[str] | None,
    Option(
        "--template-arg",
        metavar="KEY=VALUE",
        help="For the chat template, like enable_thinking=true. Repeatable.",
        rich_help_panel=_LOADING,
    ),
]
ChatOption = Annotated[
    Literal["auto", "task", "off"],
    Option(
        help="What goes in the chat template: everything, only the task, or nothing.",
        rich_help_panel=_LOADING,
    ),
]
_STATUSES = ("broken", "moved", "inconclusive")


def diff(
    tuned: Annotated[
        list[str],
        Argument(
            metavar="TUNED...",
            help="An adapter, a model or a Trainer's folder; a GGUF file or a server's URL; or "
            "lm-eval's logs.",
        ),
    ],
    base: Annotated[
        str | None,
        Option(
            metavar="MODEL",
            help="What it was tuned from, by default the one that it records. For a GGUF file or "
            "a server, the adapter or model that it should equal.",
        ),
    ] = None,
    tasks: Tasks = None,
    prompts: Annotated[
        Path | None, Option(metavar="FILE", help="Your own prompts to measure drift on.")
    ] = None,
    texts: Annotated[
        list[Path] | None,
        Option("--text", metavar="FILE", help="Also measure drift on this text. Repeatable."),
    ] = None,
    suites: Annotated[
        list[str] | None,
        Option(
            "--suite",
            metavar="NAME",
            help=(
                "core (the default), arc_easy, arc_challenge, piqa, winogrande, sciq, "
                "lambada_openai, mmlu or gsm8k. Repeatable."
            ),
        ),
    ] = None,
    checks: Annotated[
        list[str] | None,
        Option("--check", metavar="FILE.py:NAME", help="Also run a check of your own. Repeatable."),
    ] = None,
    system: System = None,
    metric: Annotated[
        str | None,
        Option(metavar="M", help="How to score --task, such as exact_match, or FILE.py:FUNCTION."),
    ] = None,
    served_model: Annotated[
        str | None, Option(metavar="NAME", help="Which of a server's models to ask.")
    ] = None,
    fail_on: Annotated[
        Literal["broken", "moved", "inconclusive"] | None,
        Option(
            help="Exit with 3 if the last model has this status, or one before it in this list."
        ),
    ] = None,
    limit: Annotated[
        int | None, Option(min=1, metavar="N", help="The most rows of each part.")
    ] = None,
    out: options.Out = None,
    as_json: options.AsJson = False,
    data_dir: options.DataDir = None,
    device: options.Device = "auto",
    dtype: DtypeOption = "auto",
    quantize: QuantizeOption = "auto",
    device_map: DeviceMapOption = None,
    trust_remote_code: TrustRemoteCode = False,
    template_arguments: TemplateArguments = None,
    chat: ChatOption = "auto",
) -> None:
    """Say what a fine-tune broke, with no test data. Resumes if stopped."""
    from curlora.diff.report import DiffReport
    from curlora.diff.terminal import show_diff
    from curlora.render.console import stdout, terminal_progress
    from curlora.store.folder import RunFolder

    result = curlora.diff(
        tuned,
        base,
        tasks or (),
        prompts=prompts,
        texts=texts or (),
        suites=suites or (),
        checks=checks or (),
        system=system,
        metric=metric,
        served_model=served_model,
        limit=limit,
        out=out,
        data_dir=data_dir,
        device=device,
        dtype=dtype,
        quantize=quantize,
        device_map=device_map,
        trust_remote_code=trust_remote_code,
        chat_template_kwargs=_parsed(template_arguments),
        chat=chat,
    )
    if runtime().rank:
        return
    assert result.folder
    if as_json:
        print(json.dumps(result.model_dump(mode="json"), indent=1))
    else:
        show_diff(stdout(), DiffReport(RunFolder(result.folder)))
    terminal_progress().say(f"The records, results.json and report.html are in {result.folder}")
    if fail_on:
        failing = _STATUSES[: _STATUSES.index(fail_on) + 1]
        last = result.models[-1]
        if last.status in failing:
            raise Exit(3)
    if any(finding.code == "diverged" for finding in result.findings):
        raise Exit(1)


def repair(
    tuned: Annotated[
        str, Argument(metavar="TUNED", help="A LoRA, a CURLoRA, a whole model, or a run's stage.")
    ],
    out: Annotated[Path, Option(metavar="DIR", help="A new or empty folder for the result.")],
    tasks: Tasks = None,
    base: Base = None,
    prompts: Annotated[
        Path | None, Option(metavar="FILE", help="Your own general prompts to train on.")
    ] = None,
    system: System = None,
    scale: Annotated[
        float | None, Option(metavar="S", help="Only multiply the update by this, from 0 to 1.")
    ] = None,
    as_json: options.AsJson = False,
    data_dir: options.DataDir = None,
    device: options.Device = "auto",
    dtype: DtypeOption = "auto",
    quantize: QuantizeOption = "auto",
    device_map: DeviceMapOption = None,
    trust_remote_code: TrustRemoteCode = False,
    template_arguments: TemplateArguments = None,
    chat: ChatOption = "auto",
) -> None:
    """Repair a fine-tune, and check the result. Exits with 3 if that fails. Resumes if stopped."""
    from curlora.render.console import stdout, terminal_progress
    from curlora.repair.command import repair as run_repair
    from curlora.repair.summary import show_repair

    result = run_repair(
        tuned,
        tasks or (),
        out,
        base=base,
        prompts=prompts,
        system=system,
        scale=scale,
        data_dir=data_dir,
        device=device,
        dtype=dtype,
        quantize=quantize,
        device_map=device_map,
        trust_remote_code=trust_remote_code,
        chat_template_kwargs=_parsed(template_arguments),
        chat=chat,
    )
    if as_json:
        print(json.dumps(result.model_dump(mode="json"), indent=1))
    else:
        show_repair(stdout(), result)
    terminal_progress().say(f"The model, its card and repair.json are in {result.out}")
    if not result.mended:
        raise Exit(3)


def _parsed(template_arguments: list[str] | None) -> dict[str, Any]:
    from curlora.config.overrides import parse_assignments

    return parse_assignments(template_arguments or (), "--template-arg")
