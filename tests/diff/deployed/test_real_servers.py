"""`diff` of the real llama-server and Ollama, which serve the zoo's tiny model on loopback."""

import pytest

import curlora
from benchmarks.servers import llama_server, program, quantize
from benchmarks.zoo_served import KINDS, OLLAMA_TEMPLATE, on_ollama
from curlora.config.load_options import LoadOptions
from curlora.diff.checks.long_context import long_context
from curlora.errors import InputError
from curlora.targets.reference_model import ReferenceModel
from curlora.targets.servers.kinds import find_server
from curlora.targets.servers.target import HttpTarget
from curlora.targets.target import Prompt

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def needs(name):
    reason = f"{name} is not installed, so it was NOT tested. Run `make servers`."
    return pytest.mark.skipif(not program(name), reason=reason)


def served(*names):
    kinds = {kind.name: kind for kind in KINDS}
    return [
        pytest.param(
            kinds[name], id=name, marks=needs("ollama" if "ollama" in name else "llama-server")
        )
        for name in names
    ]


@pytest.mark.parametrize(
    "kind",
    served(
        *("server-with-other-template", "server-drops-system", "server-adds-bos"),
        *("server-with-other-end", "server-ignores-eos", "server-too-hot"),
        *("server-with-short-context", "server-of-the-base", "server-lora-too-weak"),
        "server-with-other-rope",
        *("ollama-guesses-template", "ollama-cuts-prompts", "ollama-stops-early"),
    ),
)
def test_a_faulty_server_has_its_cause_named_with_its_own_remedy(shop, kind):
    with shop.deployed(kind) as (url, reference):
        found = curlora.diff(url, reference, [shop.task], limit=16, progress=False)
    [model] = found.models
    codes = [finding.code for finding in found.findings]
    finding = found.findings[codes.index(*kind.causes)]
    assert model.status in ("broken", "moved")
    assert ("Modelfile" in finding.message) == ("ollama" in kind.name)
    assert ("same-as-base" in codes) == ("same-as-base" in kind.causes)


@pytest.mark.parametrize("kind", served("server-with-lora", "ollama-f16"))
def test_a_sound_server_is_intact_and_passes_the_gate(shop, kind, cli):
    with shop.deployed(kind) as (url, reference):
        outcome = cli("diff", url, "--base", reference, "--task", shop.task, "--out", "out")
    assert " is intact: it is close to the reference (drift 0.000)" in " ".join(outcome.out.split())
    assert "It shows 100% of the adapter's effect." in " ".join(outcome.out.split())
    assert cli("gate", "out", "--max-drift", 0.05, "--max-drop", 0.1).code == 0


@needs("llama-server")
def test_a_file_and_its_server_show_the_same_quantisation(shop):
    file = quantize(shop.file("F16"), shop.root / "small.gguf", "Q4_K_M")
    with llama_server(file) as url:
        as_file, as_served = curlora.diff(
            [file, url], shop.adapter, limit=32, progress=False
        ).models
    assert as_file.deployment.precision == "Q4_K_M"
    assert as_served.deployment.is_quantised
    assert as_served.deployment.strength == pytest.approx(as_file.deployment.strength, abs=0.2)


@needs("llama-server")
def test_llama_servers_key_is_asked_for_and_sent(shop, monkeypatch):
    with llama_server(shop.file(), "--api-key", "sesame") as url:
        with pytest.raises(InputError, match="CURLORA_API_KEY"):
            curlora.diff(url, shop.adapter, limit=2, progress=False)
        monkeypatch.setenv("CURLORA_API_KEY", "sesame")
        [model] = curlora.diff(url, shop.adapter, limit=2, progress=False).models
    assert model.drift[0].kl.value < 1e-4


@pytest.mark.parametrize(
    "serve",
    [
        pytest.param(lambda shop: llama_server(shop.file()), marks=needs("llama-server")),
        pytest.param(on_ollama(OLLAMA_TEMPLATE), marks=needs("ollama")),
    ],
)
def test_a_server_continues_a_reply_as_the_reference_does(shop, serve):
    reference = ReferenceModel(str(shop.adapter), LoadOptions(device="cpu"), print)
    with serve(shop) as url, reference.source().open() as own:
        target = HttpTarget("tiny", find_server(url, None), own)
        written = target.continue_replies(
            Prompt("Explain the tides."), ["Early that morning two herons"], 3
        )
    assert written == [" crossed the grey"]


def test_written_codes_are_scored_as_recalled_ones(shop):
    check = long_context(shop.tokenizer.backend_tokenizer, 2048)

    def forgets_the_first(prompt, starts, max_tokens):
        facts = dict(line.rsplit(" ", 1) for line in prompt.text.splitlines()[:24])
        return [" none", *(f" {facts[start.splitlines()[-1]]}\nThe 7" for start in starts[1:])]

    assert check.score_replies(check.written_replies(forgets_the_first)) == [0] + [1] * 23
