"""Methods that have no meaning for the experiment's tasks or model."""

from curlora.experiment.document import Document
from curlora.experiment.methods import Method
from curlora.experiment.schema import ExperimentFile
from curlora.experiment.variants import Variant


def refuse_misfits(document: Document, file: ExperimentFile, variants: list[Variant]) -> None:
    for variant in variants:
        if problem := _misfit(variant.method, file):
            raise document.error(("methods", variant.index), problem)


def _misfit(method: Method, file: ExperimentFile) -> str | None:
    heads = [task.head_name for task in file.tasks if task.format == "head"]
    shares_head = len(set(heads)) < len(heads)
    in_words = [task.name for task in file.tasks if task.format != "head" and not task.watch]
    if method.adapter == "full" and file.model.quantize:
        return "`full` cannot train quantised weights. Remove `model.quantize`, or this method."
    if method.uses("distill") and in_words:
        return (
            f"`distill` keeps the outputs of heads, and {in_words[0]} has none. Use `replay` or "
            "`anchor` for tasks that answer in words."
        )
    if method.uses("isolated") and shares_head:
        return "`isolated` keeps tasks apart, and some share a head. Remove it, or their `head`."
    for name in ("ewc", "distill"):
        if method.adapter == "frozen" and method.uses(name) and not shares_head:
            return f"`{name}` has no effect on `frozen` unless tasks share a head. Remove it."
    return None
