"""Measure a GGUF file: its metadata is compared with the reference's, and its weights are run."""

import json
from collections.abc import Sequence

from curlora.chat.chat_template import ChatTemplate, TemplateError
from curlora.chat.dialogue import Request
from curlora.diff.cache import Cache
from curlora.diff.deployed.file_config import compare_config
from curlora.diff.deployed.findings import Findings
from curlora.diff.deployed.prompt import compare_prompts
from curlora.diff.deployed.sampling import compare_sampling
from curlora.diff.measure import measure
from curlora.diff.measurement import Measurement
from curlora.diff.suite import PROMPTS, Suite
from curlora.errors import InputError
from curlora.names import format_names
from curlora.progress import Progress
from curlora.targets.gguf_file import GgufFile
from curlora.targets.local import LocalTarget
from curlora.targets.reference_model import ReferenceModel
from curlora.targets.servers.connection import RefusedError
from curlora.targets.servers.server import Rendering
from curlora.targets.target import Prompt
from curlora.targets.top_tokens import TopTokens

# llama.cpp stops at a token with one of these texts, whatever the file says.
_KNOWN_ENDS = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"),
    *("<|return|>", "<|call|>", "<end_of_turn>", "<eos>", "<turn|>", "</s>", "<EOT>"),
}
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "penalty_repeat": "repetition_penalty",
}
_ORDINARY = 1  # the type of a token that is not special
_GENERAL_ROWS = 48


class DeployedFile:
    """A GGUF file that should equal a reference.

    Args:
        file: The file.
        title: What reports call it.
        reference: The model that it should equal.
    """

    def __init__(self, file: GgufFile, title: str, reference: ReferenceModel) -> None:
        self._file = file
        self._reference = reference
        self.source = file.source(reference, title)
        self.findings = Findings(title, file.describe())
        self.findings.deployment.not_seen.append(
            "the program that will run it, with its tokenizer (serve it, and give `diff` the URL)"
        )

    def inspect(self, reference: LocalTarget, task_prompts: Sequence[Prompt]) -> None:
        """Compare the file's tokenizer, template, end tokens and settings with the reference's."""
        self._compare_vocabulary(reference)
        if reference.is_chat and not self._file.metadata.get("tokenizer.chat_template"):
            evidence = "it has no chat template, so a server will guess one."
            self.findings.add("template-differs", "broken", evidence, "template")
        else:
            compare_prompts(
                self.findings, reference, task_prompts, lambda each: self._render(reference, each)
            )
        self._compare_end_tokens(reference)
        compare_config(self.findings, self._file, self._reference.config)
        metadata = self._file.metadata
        saved = {name: metadata.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
        defaults = {name: value for name, value in saved.items() if value is not None}
        settings = self._reference.generation_settings()
        # The converter copies a temperature even from a model that does not sample.
        compare_sampling(self.findings, defaults, settings | {"do_sample": True})

    def measure(
        self,
        suite: Suite,
        base: Measurement,
        task_prompts: Sequence[Prompt],
        cache: Cache,
        progress: Progress,
    ) -> tuple[Measurement, TopTokens | None]:
        """Measure the weights. Return that, and their likeliest tokens if the strength is wanted.

        They are asked in the reference's template, so that no other fault is mixed with theirs.
        """
        with self.source.open() as target:
            found = measure(target, suite, base, cache=cache, progress=progress)
            if found.problem or not (self._reference.is_adapter and suite.prompts):
                return found, None
            general = base.references[PROMPTS]
            sequences, last = general.sequences[:_GENERAL_ROWS], general.last[:_GENERAL_ROWS]
            if task_prompts:
                questions = target.encode(task_prompts, suite.prompt_tokens)
                replies = target.generate(task_prompts, max_tokens=suite.prompt_tokens)
                for question, reply in zip(questions, replies, strict=True):
                    sequences.append([*question, *reply.tokens[:-1]])
                    last.append(max(1, len(reply.tokens)))
            return found, TopTokens.of(target, sequences, last)

    def _token(self, role: str) -> int | None:
        """Return the id that the file gives a role such as "bos", if it gives a valid one."""
        token = self._file.metadata.get(f"tokenizer.ggml.{role}_token_id")
        return token if token is not None and token < len(self._tokens) else None

    @property
    def _tokens(self) -> list[str]:
        tokens: list[str] = self._file.metadata.get("tokenizer.ggml.tokens", [])
        return tokens

    def _is_ordinary(self, token: int) -> bool:
        kinds = self._file.metadata.get("tokenizer.ggml.token_type", [])
        return bool(kinds) and kinds[token] == _ORDINARY and self._tokens[token] not in _KNOWN_ENDS

    def _compare_vocabulary(self, reference: LocalTarget) -> None:
        """Report tokens that are missing or renumbered, and special ones that lost their type."""
        raw, tokens = reference.tokenizer.raw, self._tokens
        # The converter leaves out a token that the model has no row for, as Gemma's for images.
        size = self._reference.config.vocab_size
        vocabulary = {text: token for text, token in raw.get_vocab().items() if token < size}
        differing = [
            text
            for text, token in sorted(vocabulary.items(), key=lambda item: item[1])
            # The converter writes SentencePiece's mark for a space as a space, in added tokens.
            if token >= len(tokens) or tokens[token].replace("▁", " ") != text.replace("▁", " ")
        ]
        if 2 * len(differing) > len(vocabulary):
            raise InputError(
                f"{self._file.name}: its vocabulary is not that of {self._reference.name}. Give "
                "as --base the model that it was made from."
            )
        template = str(reference.tokenizer.pretrained.chat_template)
        unmarked = [
            added.content
            for token, added in raw.get_added_tokens_decoder().items()
            if added.content in template and token < len(tokens) and self._is_ordinary(token)
        ]
        metadata = self._file.metadata
        is_bpe = metadata.get("tokenizer.ggml.model") == "gpt2"
        merges = {" ".join(pair) for pair in json.loads(raw.to_str())["model"].get("merges", [])}
        if differing:
            evidence = f"its vocabulary differs from the reference's in {format_names(differing)}."
        elif unmarked:
            evidence = (
                f"it marks {format_names(unmarked)} as ordinary text, so a server will split that "
                "part of the chat template into pieces."
            )
        elif is_bpe and merges != set(metadata.get("tokenizer.ggml.merges", [])):
            evidence = "its BPE merges are not the reference's, so it splits text otherwise."
        elif is_bpe and "tokenizer.ggml.pre" not in metadata:
            evidence = "it does not say how to split text, so a server will guess."
        else:
            return
        self.findings.add("tokenizer-differs", "broken", evidence, "tokenizer")

    def _render(self, reference: LocalTarget, request: Request) -> Rendering:
        """Return the prompt that the file's template gives, with BOS as llama.cpp adds it."""
        metadata, tokenizer = self._file.metadata, reference.tokenizer
        roles = {role: self._token(role) for role in ("bos", "eos")}
        text = request.text
        if request.messages:
            sources = {"default": metadata["tokenizer.chat_template"]}
            if "tokenizer.chat_template.tool_use" in metadata:
                sources["tool_use"] = metadata["tokenizer.chat_template.tool_use"]
            specials = {f"{r}_token": self._tokens[t] for r, t in roles.items() if t is not None}
            try:
                template = ChatTemplate(sources, specials | tokenizer.template_arguments)
                text = template.as_served(request.messages, request.tools)
            except TemplateError as error:
                raise RefusedError(self._file.name, f'the template error "{error}"') from None
        tokens = tokenizer.with_specials.encode(text, add_special_tokens=False).ids
        # Without the key, llama.cpp goes by the kind of tokenizer, which is not judged here.
        adds_bos = metadata.get("tokenizer.ggml.add_bos_token", request.tokens[0] == roles["bos"])
        if adds_bos and roles["bos"] is not None and tokens[:1] != [roles["bos"]]:
            tokens.insert(0, roles["bos"])
        return Rendering(text, tokens)

    def _compare_end_tokens(self, reference: LocalTarget) -> None:
        """Report a file that would not stop where the reference does, or would stop at a word."""
        wanted = reference.dialogue().end_token
        named = {t for t in map(self._token, ("eos", "eot", "eom")) if t is not None}
        if wanted is None or wanted >= len(self._tokens):
            return
        ordinary = [self._tokens[t] for t in named - {wanted} if self._is_ordinary(t)]
        if wanted not in named and self._tokens[wanted] not in _KNOWN_ENDS:
            listed = format_names([self._tokens[token] for token in sorted(named)]) or "no token"
            evidence = f"it stops at {listed}, and the reference at {self._tokens[wanted]}."
        elif ordinary:
            evidence = f"it also stops at {format_names(ordinary)}, which is ordinary text."
        else:
            return
        self.findings.add("end-token-differs", "broken", evidence, "end-token", token=wanted)
