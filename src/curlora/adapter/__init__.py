"""CURLoRA (Fawi, 2024, arXiv:2408.14572) as a PEFT method, registered on import.

Usage: `model = peft.get_peft_model(base, CURLoRAConfig(r=16))`.
"""

from curlora.adapter.config import CURLoRAConfig
from curlora.adapter.diagnostics import UpdateSize, update_sizes
from curlora.adapter.export import export_lora
from curlora.adapter.model import register as _register

__all__ = ["CURLoRAConfig", "UpdateSize", "export_lora", "update_sizes"]

_register()
