"""Which stored weights can be sampled: plain ones, and bitsandbytes' 4-bit and 8-bit kinds."""

from torch import Tensor, nn


def check_readable(weight: Tensor, layer_name: str) -> None:
    # Other quantisers subclass `nn.Linear` too, and their codes must not be taken for weights.
    is_plain = type(weight.data) is Tensor and weight.is_floating_point() and weight.itemsize > 1
    if not is_plain and type(weight).__name__ not in ("Params4bit", "Int8Params"):
        raise ValueError(
            f"{layer_name} holds its weight as {type(weight).__name__} of {weight.dtype}, which "
            "CURLoRA cannot sample. Load the model unquantised, or quantised with bitsandbytes."
        )
    if getattr(getattr(weight, "quant_state", None), "packing_format_for_cpu", False):
        raise ValueError(
            f"{layer_name}: bitsandbytes has repacked this weight for inference on the CPU, and it "
            "can no longer be read. Load the model again, and add the adapter before running it."
        )


def prevent_repacking(model: nn.Module) -> None:
    """On CPUs with AVX512-BF16, bitsandbytes repacks 4-bit weights at the first evaluation.

    After that they dequantise to the wrong values, and take a path that is meant for inference.
    """
    for module in model.modules():
        if getattr(module, "support_avx512bf16_for_cpu", False):
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]
