"""`diff` of a URL, against a stand-in server: the figures, the key, and all that can go wrong."""

import json
import socket
import time
from datetime import date
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoTokenizer

import curlora
from benchmarks.zoo_served import TEMPLATE, WITHOUT_SYSTEM
from benchmarks.zoo_tiny import ROUTES, chat
from curlora.errors import InputError
from curlora.targets.servers import connection
from tests.diff.deployed.stand_in import StandIn
from tests.support import write_rows

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

KEY = "sk-not-to-be-seen"
CHAT = "/v1/chat/completions"


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(connection._RETRY, "backoff_factor", 0)


def tuned(shop):
    return PeftModel.from_pretrained(shop.load(), shop.adapter).merge_and_unload()


def stand_in(shop, model=None, **settings):
    return StandIn(model or tuned(shop), AutoTokenizer.from_pretrained(shop.base), **settings)


def diff(shop, server, base=None, limit=4, **options):
    with server.running() as url:
        return curlora.diff(url, base or shop.adapter, limit=limit, progress=False, **options)


def findings(found):
    return {finding.code: finding for finding in found.findings}


def stored_bytes():
    return b"".join(file.read_bytes() for file in Path().rglob("*") if file.is_file())


def test_drift_is_the_kl_of_the_servers_listed_tokens_along_its_own_answers(shop):
    reference, served = tuned(shop), tuned(shop)
    torch.manual_seed(0)
    served.lm_head.weight.data += 0.1 * torch.randn_like(served.lm_head.weight)
    prompts = ["Where is Peru?", "Explain the tides.", "Order 512: one sofa, please"]
    Path("prompts.txt").write_text("\n".join(prompts))
    [model] = diff(shop, stand_in(shop, served), prompts="prompts.txt").models

    divergences = []
    for text in prompts:
        asked = shop.tokenizer.apply_chat_template(chat(text), add_generation_prompt=True)
        start = len(asked["input_ids"])
        whole = served.generate(torch.tensor([asked["input_ids"]]), max_new_tokens=32)
        own, other = (m(whole).logits[0, start - 1 : -1].softmax(1) for m in (served, reference))
        for p, q in zip(own.double(), other.double(), strict=True):
            top = [t for t in p.topk(10).indices if "\ufffd" not in shop.tokenizer.decode([t])]
            p, q = (torch.stack([*(x[t] for t in top), 1 - sum(x[t] for t in top)]) for x in (p, q))
            divergences.append(float((p * (p / q).log()).sum()))
    assert model.drift[0].tokens == len(divergences)
    assert model.drift[0].kl.value == pytest.approx(sum(divergences) / len(divergences), rel=1e-2)
    assert model.drift[0].kl.value > 1e-3


def test_every_request_is_greedy_and_none_is_cached(shop):
    server = stand_in(shop)
    with server.running() as url:
        first = curlora.diff(url, shop.adapter, [shop.task], limit=8, progress=False)
        server.model = shop.load()  # it changes behind its URL
        second = curlora.diff(url, shop.adapter, [shop.task], limit=8, progress=False)
    assert first.models[0].deployment.strength == pytest.approx(1, abs=0.01)
    assert "same-as-base" not in findings(first)
    assert second.models[0].deployment.strength == pytest.approx(0, abs=0.01)
    assert findings(second)["same-as-base"].status == "broken"
    assert first.folder == second.folder
    sent = [body for path, body, _ in server.asked if path == CHAT]
    assert {(b["temperature"], b["top_p"], b["presence_penalty"]) for b in sent} == {(0, 1, 0)}


def test_a_server_that_hides_its_prompt_is_judged_by_its_token_counts(shop):
    server = stand_in(shop)
    server.tokenizer.chat_template = WITHOUT_SYSTEM
    found = diff(shop, server)
    assert "tokens of a chat with a system turn" in findings(found)["template-differs"].message
    assert found.models[0].status == "broken"
    assert any("only its length was compared" in phrase for phrase in found.not_measured)


def test_vllms_tokens_show_where_its_prompt_differs(shop):
    server = stand_in(shop, owner="vllm")
    server.tokenizer.chat_template = TEMPLATE.replace("assistant\n", "assistant: ")
    finding = findings(diff(shop, server))["template-differs"]
    assert "Start vLLM" in finding.message
    assert finding.examples[0].base.endswith('<|turn|>assistant\\n"')
    assert finding.examples[0].tuned.endswith('<|turn|>assistant: "')


def whole_reference(shop, template):
    folder = Path("whole")
    tuned(shop).save_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(shop.base, chat_template=template)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder


def test_a_template_that_tells_the_date_is_no_difference(shop):
    template = "{{ strftime_now('%Y-%m-%d') }}" + TEMPLATE
    server = stand_in(shop, owner="vllm")
    server.tokenizer.chat_template = date.today().isoformat() + TEMPLATE
    found = diff(shop, server, whole_reference(shop, template))
    assert "template-differs" not in findings(found)
    assert any("give the adapter as --base" in phrase for phrase in found.not_measured)


def test_dropped_tools_are_named(shop):
    template = "{% if tools %}{{ tools | tojson }}{% endif %}" + TEMPLATE
    finding = findings(diff(shop, stand_in(shop), whole_reference(shop, template)))
    assert "leaves the tools out" in finding["template-differs"].message
    assert finding["template-differs"].status == "broken"


def test_a_model_without_a_template_is_asked_to_continue_texts(shop):
    server = stand_in(shop)
    found = diff(shop, server, whole_reference(shop, None))
    assert CHAT not in {path for path, _, _ in server.asked}
    assert found.models[0].drift[0].tokens > 0
    assert found.models[0].drift[0].kl.value < 1e-4
    assert "template-differs" not in findings(found)


def test_classes_are_scored_on_what_both_models_write(shop):
    rows = [
        {"text": f"Order {n}: one {t}, please", "label": d}
        for n in range(100, 108)
        for t, d in ROUTES.items()
    ]
    file = write_rows(Path("routes-test.jsonl"), rows)
    [task] = diff(shop, stand_in(shop), tasks=[file], limit=24).models[0].tasks
    assert (task.metric, task.rows, task.lost, task.gained) == ("exact_match", 24, 0, 0)


def test_a_failed_request_is_never_a_wrong_answer(shop):
    def fault(path, body):
        if path == CHAT and "Unlucky 3" in str(body):
            return 500, {"error": {"message": "it fell over"}}
        return None

    cases = [curlora.Case(f"Unlucky {number}") for number in range(4)]
    check = curlora.Check("mine", cases, lambda reply, case: True)
    found = diff(shop, stand_in(shop, fault=fault), checks=[check])
    assert "mine" not in [each.name for each in found.models[0].checks]
    assert "on mine, since it answered a request with HTTP 500 (it fell over)" in (
        findings(found)["requests-failed"].message
    )
    assert found.models[0].status == "inconclusive"


def test_a_busy_server_is_asked_again(shop):
    def fault(path, body):
        return (429, {"error": "slow down"}) if len(server.asked) in (1, 2, 20, 30) else None

    server = stand_in(shop, fault=fault)
    assert "requests-failed" not in findings(diff(shop, server))


def test_what_a_server_differs_from_itself_is_no_damage(shop):
    class Unsteady(StandIn):
        def complete(self, body):
            weight = self.model.lm_head.weight
            weight.data = steady + 0.2 * torch.randn_like(steady)
            return super().complete(body)

    model = tuned(shop)
    steady = model.lm_head.weight.data.clone()
    torch.manual_seed(0)
    found = diff(shop, Unsteady(model, shop.tokenizer), limit=24)
    [result] = found.models
    assert result.drift[0].kl.value > 0.05
    assert result.deployment.own_drift > 0.05
    assert findings(found)["server-varies"].status == "inconclusive"
    assert "drift" not in [reason.cause for reason in result.reasons if reason.status == "broken"]


def test_the_key_goes_to_the_server_and_nowhere_else(shop, monkeypatch, cli):
    monkeypatch.setenv("CURLORA_API_KEY", KEY)
    proxy = stand_in(shop)

    def repeats_the_key(path, body):
        return (400, {"error": f"bad {KEY}"}) if "guide" in str(body) else None

    server = stand_in(shop, fault=repeats_the_key)
    with proxy.running() as proxy_url, server.running() as url:
        monkeypatch.setenv("http_proxy", proxy_url.removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", "")
        outcome = cli("diff", url, "--base", shop.adapter, "--limit", 4)
    assert {header for _, _, header in server.asked} == {f"Bearer {KEY}"}
    assert proxy.asked == []
    assert "bad [key]" in " ".join(outcome.out.split())
    assert KEY not in outcome.out + outcome.err
    assert KEY.encode() not in stored_bytes()


def test_openais_key_is_not_sent(shop, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    server = stand_in(shop, fault=lambda path, body: (401, {"error": "no key"}))
    with pytest.raises(InputError, match="Put the server's key in CURLORA_API_KEY"):
        diff(shop, server)
    assert {header for _, _, header in server.asked} == {None}


def test_a_redirect_is_not_followed(shop):
    other = stand_in(shop)
    with other.running() as url, pytest.raises(InputError, match="redirects"):
        diff(shop, stand_in(shop, fault=lambda path, body: (307, f"{url}/models")))
    assert other.asked == []


@pytest.mark.parametrize(
    "form", ["http://me:{}@127.0.0.1:{}/v1", "http://127.0.0.1:{1}/v1?key={0}"]
)
def test_a_url_with_a_secret_is_refused_and_not_repeated(shop, cli, form):
    server = stand_in(shop)
    with server.running() as url:
        port = url.removesuffix("/v1").rpartition(":")[2]
        outcome = cli("diff", form.format(KEY, port), "--base", shop.adapter, "--out", "out")
    assert outcome.code == 2
    assert "CURLORA_API_KEY" in outcome.err
    assert KEY not in outcome.err
    assert KEY.encode() not in stored_bytes()
    assert server.asked == []


def without_logprobs(server):
    def fault(path, body):
        return server.answer(path, body | {"logprobs": None})

    return fault


@pytest.mark.parametrize(
    ("make_fault", "message"),
    [
        (lambda _: lambda path, body: (503, {"error": "Loading model"}), "is still loading"),
        (lambda _: lambda path, body: (200, "<html>"), "no OpenAI-compatible API"),
        (lambda _: lambda path, body: (200, {"data": []}), "serves no model"),
        (without_logprobs, "does not list the log-probabilities"),
        (lambda _: lambda path, body: (200, {"a": 1}) if path == CHAT else None, "no completion"),
        (lambda _: lambda path, body: time.sleep(1.5), "did not answer a request within 1 second"),
    ],
)
def test_a_server_that_cannot_be_used_gets_a_message(shop, monkeypatch, make_fault, message):
    if "within" in message:
        monkeypatch.setenv("CURLORA_SERVER_TIMEOUT", "1")
    server = stand_in(shop)
    server.fault = make_fault(server)
    with pytest.raises(InputError, match=message):
        diff(shop, server)


def test_a_server_that_is_down_gets_a_message(shop):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match="Check that the server is running"):
            curlora.diff(f"http://127.0.0.1:{closed.getsockname()[1]}", shop.adapter)


def test_one_of_several_models_is_chosen_by_name(shop, cli):
    server = stand_in(shop, names=("base", "support:latest"))
    with server.running() as url:
        command = ["diff", url, "--base", shop.adapter, "--limit", 4]
        assert "Choose one with --served-model" in cli(*command).err
        assert 'Did you mean "base"?' in cli(*command, "--served-model", "bass").err
        result = json.loads(cli(*command, "--served-model", "support", "--json").out)
    assert result["models"][0]["name"] == "support:latest"
    assert {body["model"] for path, body, _ in server.asked if path == CHAT} == {"support:latest"}


def test_what_needs_a_likelihood_is_refused_before_anything_is_asked(shop):
    Path("text.txt").write_text("Some words. " * 50)
    server = stand_in(shop)
    with pytest.raises(InputError, match="--text: a server cannot score a given text"):
        diff(shop, server, texts=["text.txt"])
    assert CHAT not in {path for path, _, _ in server.asked}


def rewriting_tokens(server, rewrite):
    """Make a server pass each token that it lists through `rewrite`."""

    def fault(path, body):
        status, answer = server.answer(path, body)
        if path == CHAT and body.get("logprobs"):
            for position in answer["choices"][0]["logprobs"]["content"]:
                for entry in (position, *position["top_logprobs"]):
                    entry.update(rewrite(entry))
        return status, answer

    server.fault = fault
    return server


def test_every_way_to_name_a_token_gives_the_same_drift(shop):
    def as_piece(entry):  # as MLX-LM does
        token = shop.tokenizer(entry["token"]).input_ids[0]
        return {"id": token, "token": shop.tokenizer.convert_ids_to_tokens(token)}

    def as_impossible(entry):
        return {"logprob": None} if entry["logprob"] < -9 else {}

    servers = [stand_in(shop), stand_in(shop, owner="vllm")]
    servers += [rewriting_tokens(stand_in(shop), each) for each in (as_piece, as_impossible)]
    drifts = [diff(shop, server).models[0].drift[0] for server in servers]
    assert len({drift.tokens for drift in drifts}) == 1
    assert max(drift.kl.value for drift in drifts) < 0.01


def test_tokens_that_cannot_be_matched_are_no_evidence(shop):
    server = rewriting_tokens(stand_in(shop), lambda entry: {"token": "no such token"})
    found = diff(shop, server)
    assert findings(found)["tokens-unmatched"].status == "inconclusive"
    assert found.models[0].drift == []


@pytest.mark.parametrize("trigger", ["List the codes", "You are a guide", "one lamp"])
def test_an_error_that_names_no_cause_is_given_none(shop, trigger):
    def fault(path, body):
        if path == "/api/version":
            return 307, "/login"
        return (500, {"error": "out of memory"}) if trigger in str(body) else None

    found = diff(shop, stand_in(shop, fault=fault), tasks=[shop.task], limit=12)
    assert findings(found)["requests-failed"].status == "inconclusive"
    assert not findings(found).keys() & {"template-differs", "context-shorter"}
    assert found.models[0].drift


def test_a_changed_figure_is_shown_though_drift_is_small(shop, monkeypatch):
    said = {"Price?": ("It costs 1490", "It costs 1400"), "Size?": ("It is 25 cm", "About 25 cm")}

    def reference_says(task, learner, examples):
        return [(said[example.texts[0]][0], False) for example in examples]

    def server_says(path, body):
        question = body["messages"][0]["content"] if path == CHAT else None
        if question in said and body["max_tokens"] > 1 and not body.get("logprobs"):
            message = {"content": said[question][1]}
            return 200, {"choices": [{"message": message, "finish_reason": "stop"}]}
        return None

    monkeypatch.setattr("curlora.tasks.generation.GenerationTask._generate", reference_says)
    rows = [{"messages": chat(question, right)} for question, (right, _) in said.items()]
    file = write_rows(Path("prices-test.jsonl"), rows)
    found = diff(shop, stand_in(shop, fault=server_says), tasks=[file])
    [row] = findings(found)["figures-changed"].examples
    assert (row.base, row.tuned) == ("It costs 1490", "It costs 1400")
    assert found.models[0].status == "moved"
