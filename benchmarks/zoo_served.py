"""The zoo's deployments: a sound LoRA of the tiny chat model, converted and served well or badly.

The servers are the real llama-server and Ollama. The reference is always the adapter.
"""

from contextlib import contextmanager, nullcontext

from peft import PeftModel

from benchmarks import zoo_tiny
from benchmarks.llama_files import write_lora, write_model
from benchmarks.servers import llama_server, ollama
from benchmarks.zoo_tiny import Kind

# llama.cpp knows the tiny model's usual end token by its text, and would never lose it.
END = "<|done|>"
TEMPLATE = zoo_tiny.TEMPLATE.replace(zoo_tiny.END, END)
WITHOUT_SYSTEM = TEMPLATE.replace("in messages", "in messages if m.role != 'system'")
OLLAMA_TEMPLATE = (
    'TEMPLATE """{{ range .Messages }}<|turn|>{{ .Role }}\n{{ .Content }}<|done|>{{ end }}'
    '<|turn|>assistant\n"""'
)
NO_PENALTY = "PARAMETER repeat_penalty 1"


class Workshop(zoo_tiny.Workshop):
    """Makes one deployment of the tiny model's sound LoRA. Its base class has the arguments."""

    def __init__(self, root, name, seed=0):
        super().__init__(root, "adapter", seed)
        self.name, self.adapter = name, self.folder
        if not self.adapter.exists():
            self.lora()
            for file in self.base.glob("*"):
                if file.name.startswith(("tokenizer", "chat_template")):
                    file.write_text(file.read_text().replace(zoo_tiny.END, END))
            super().__init__(root, "adapter", seed)

    @contextmanager
    def deployed(self, kind):
        """Yield a kind's GGUF file or its server's URL, and the reference."""
        with kind.make(self) as tuned:
            yield tuned, self.adapter

    def file(self, precision="F32", scale=1.0, metadata=None):
        """Merge the adapter at a multiple of its strength, and return that model's GGUF file."""
        model = PeftModel.from_pretrained(self.load(), self.adapter)
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                weight.data *= scale
        merged = self.root / self.name
        model.merge_and_unload().save_pretrained(merged)
        self.tokenizer.save_pretrained(merged)
        return write_model(merged, self.root / f"{self.name}.gguf", precision, metadata)

    def lora_file(self):
        return write_lora(self.adapter, self.load().config, self.root / "adapter.gguf")


def as_file(**settings):
    return lambda shop: nullcontext(shop.file(**settings))


def on_llama_server(*options, **settings):
    return lambda shop: llama_server(shop.file(**settings), *options)


def with_lora(scale, merged=0.0):
    def serve(shop):
        return llama_server(shop.file(scale=merged), "--lora-scaled", f"{shop.lora_file()}:{scale}")

    return serve


def on_ollama(*lines, **settings):
    return lambda shop: ollama(tiny="\n".join([f"FROM {shop.file(**settings)}", *lines]))


def kind(name, make, *causes):
    return Kind(name, make, causes, has_task=True)


_TEMPLATE_KEY = "tokenizer.chat_template"
_EXTRA_BOS = {"tokenizer.ggml.add_bos_token": True}
_OTHER_END = {"tokenizer.ggml.eos_token_id": 0}
KINDS = [
    kind("file-without-template", as_file(metadata={_TEMPLATE_KEY: None}), "template-differs"),
    kind("file-adds-bos", as_file(metadata=_EXTRA_BOS), "template-differs"),
    kind("file-with-other-end", as_file(metadata=_OTHER_END), "end-token-differs"),
    kind("file-lost-rope", as_file(metadata={"llama.rope.freq_base": None}), "config-differs"),
    kind("file-of-the-base", as_file(precision="Q8_0", scale=0), "same-as-base"),
    kind("file-merged-twice", as_file(scale=2), "too-strong"),
    kind(
        "server-with-other-template",
        on_llama_server("--no-jinja", "--chat-template", "llama3"),
        "template-differs",
    ),
    kind(
        "server-drops-system",
        on_llama_server("--chat-template", WITHOUT_SYSTEM),
        "template-differs",
    ),
    kind("server-adds-bos", on_llama_server(metadata=_EXTRA_BOS), "template-differs"),
    kind("server-with-other-end", on_llama_server(metadata=_OTHER_END), "end-token-differs"),
    kind("server-ignores-eos", on_llama_server("--ignore-eos"), "end-token-differs"),
    kind("server-too-hot", on_llama_server("--temp", 1.8), "sampling-differs"),
    kind("server-with-short-context", on_llama_server("--ctx-size", 512), "context-shorter"),
    kind("server-of-the-base", on_llama_server(precision="Q4_0", scale=0), "same-as-base"),
    kind("server-lora-too-weak", with_lora(8**-0.5), "same-as-base"),
    kind("server-lora-on-merged", with_lora(1, merged=1), "too-strong"),
    kind("server-with-other-rope", on_llama_server("--rope-freq-base", 20), "weights-differ"),
    kind("ollama-guesses-template", on_ollama(NO_PENALTY), "template-differs"),
    kind(
        "ollama-adds-system",
        on_ollama(OLLAMA_TEMPLATE, NO_PENALTY, "SYSTEM You are a guide."),
        "template-differs",
    ),
    kind(
        "ollama-cuts-prompts",
        on_ollama(OLLAMA_TEMPLATE, NO_PENALTY, "PARAMETER num_ctx 512"),
        "template-differs",
    ),
    kind(
        "ollama-stops-early",
        on_ollama(OLLAMA_TEMPLATE, NO_PENALTY, "PARAMETER stop about"),
        "stops-early",
    ),
    kind("file-f16", as_file(precision="F16")),
    kind("file-q8", as_file(precision="Q8_0")),
    kind("file-template-rewritten", as_file(metadata={_TEMPLATE_KEY: "{# ours #}" + TEMPLATE})),
    kind("server-f32", on_llama_server()),
    kind("server-q8", on_llama_server(precision="Q8_0")),
    kind("server-with-lora", with_lora(1)),
    kind("server-one-slot", on_llama_server("--parallel", 1, "--temp", 0)),
    kind("ollama-f16", on_ollama(OLLAMA_TEMPLATE, NO_PENALTY, precision="F16")),
    kind("ollama-with-its-defaults", on_ollama(OLLAMA_TEMPLATE)),
]
