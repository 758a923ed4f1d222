"""Make CURLoRA known to PEFT.

`register_peft_method` accepts only members of PEFT's own enum, so this fills the three tables that
it would fill. PEFT does not document them, which is why its version range is narrow.
"""

from typing import Any

from peft import mapping

from curlora.adapter.config import CURLoRAConfig, MethodType
from curlora.adapter.model import CURLoRAModel


def register() -> None:
    entries: list[tuple[dict[Any, Any], object]] = [
        (mapping.PEFT_TYPE_TO_CONFIG_MAPPING, CURLoRAConfig),
        (mapping.PEFT_TYPE_TO_TUNER_MAPPING, CURLoRAModel),
        (mapping.PEFT_TYPE_TO_PREFIX_MAPPING, CURLoRAModel.prefix),
    ]
    for table, entry in entries:
        table[MethodType.CURLORA] = entry
