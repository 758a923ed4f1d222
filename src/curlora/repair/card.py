"""Write the model card of a repaired model."""

from pathlib import Path

from curlora.data.model_files import ModelFiles
from curlora.data.saved_weights import ADAPTER_CONFIG, MLX_WEIGHTS
from curlora.diff.summary import describe_sound_checks
from curlora.experiment.export.card import front_matter, public_name
from curlora.render.escaping import escape_markdown
from curlora.render.markdown import markdown_table
from curlora.repair.results import Repair
from curlora.repair.summary import describe_outcome, describe_task, repair_table, what_was_done


def repair_card(repair: Repair, base: ModelFiles, folder: Path) -> str:
    """Return the text of the model card (README.md) for the repaired model in `folder`.

    Args:
        repair: The result to describe.
        base: The base model's files. Only a base from the Hub is named in the front matter.
        folder: Holds the repaired weights, whose file names decide the card's `library_name`.
    """
    is_adapter = (folder / ADAPTER_CONFIG).exists()
    header = {"library_name": "peft" if is_adapter else "transformers"}
    if (folder / MLX_WEIGHTS).exists():
        header["library_name"] = "mlx"
    if not base.folder:
        header["base_model"] = repair.base
    paragraphs = [
        f"{repair.before.name}, a fine-tune of {public_name(repair.base)}, after curlora repair. "
        f"{what_was_done(repair)} It loads as the fine-tune did.",
        " ".join([describe_outcome(repair), *map(describe_task, repair.tasks)]),
        *filter(None, [describe_sound_checks(repair.after)]),
        *(finding.message for finding in repair.findings),
    ]
    sections = [
        front_matter(header),
        f"# {escape_markdown(repair.before.name)}, repaired",
        *map(escape_markdown, paragraphs),
        markdown_table(repair_table(repair)),
        "Drift is the mean KL divergence from the base model's next token, in nats. The repair "
        "trained on none of the prompts that are measured here. repair.json has every figure.",
    ]
    return "\n\n".join(sections) + "\n"
