"""CURLoRA as a PEFT method. Importing this package registers it.

model = peft.get_peft_model(base, CURLoRAConfig(r=16))
"""

from curlora.adapter.config import CURLoRAConfig
from curlora.adapter.diagnostics import UpdateSize, update_sizes
from curlora.adapter.export import export_lora
from curlora.adapter.model import register as _register

__all__ = ["CURLoRAConfig", "UpdateSize", "export_lora", "update_sizes"]

_register()
