"""An OpenAI-compatible server on loopback, on stock Transformers, which can be made to fail."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch


class StandIn:
    """Serves a model. `fault(path, body)` may return a (status, JSON) to send instead."""

    def __init__(self, model, tokenizer, names=("tiny",), owner="someone", fault=None):
        self.model, self.tokenizer, self.names, self.owner = model.eval(), tokenizer, names, owner
        self.fault = fault or (lambda path, body: None)
        self.asked = []
        self.lock = threading.Lock()

    def answer(self, path, body):
        if path == "/v1/models":
            return 200, {"data": [{"id": name, "owned_by": self.owner} for name in self.names]}
        if path == "/tokenize" and self.owner == "vllm":
            return 200, {"tokens": self.prompt(body)}
        if path in ("/v1/chat/completions", "/v1/completions"):
            with self.lock:
                return 200, self.complete(body)
        return 404, {"error": "not found"}

    def prompt(self, body):
        if "prompt" in body:
            return self.tokenizer(body["prompt"]).input_ids
        return self.tokenizer.apply_chat_template(
            body["messages"], tools=body.get("tools"), add_generation_prompt=True
        )["input_ids"]

    def spelled(self, token, body):
        if body.get("return_tokens_as_token_ids"):
            return f"token_id:{token}"
        return self.tokenizer.decode([token])

    @torch.no_grad()
    def complete(self, body):
        prompt = self.prompt(body)
        output = self.model.generate(
            input_ids=torch.tensor([prompt]),
            max_new_tokens=body["max_tokens"],
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        tokens = output.sequences[0, len(prompt) :].tolist()
        text = self.tokenizer.decode(tokens, skip_special_tokens=True)
        has_ended = tokens[-1] in self.model.generation_config.eos_token_id
        choice = {"finish_reason": "stop" if has_ended else "length"}
        listed = []
        for logits in output.logits:
            top = (
                logits[0].log_softmax(0).topk(body.get("top_logprobs") or body.get("logprobs") or 1)
            )
            texts = [self.spelled(token, body) for token in top.indices.tolist()]
            listed.append(list(zip(texts, top.values.tolist(), strict=True)))
        if "prompt" in body:
            choice["text"] = text
            logprobs = {
                "tokens": [top[0][0] for top in listed],
                "token_logprobs": [top[0][1] for top in listed],
                "top_logprobs": list(map(dict, listed)),
            }
        else:
            choice["message"] = {"role": "assistant", "content": text}
            tops = [[{"token": text, "logprob": value} for text, value in top] for top in listed]
            logprobs = {"content": [top[0] | {"top_logprobs": top} for top in tops]}
        choice["logprobs"] = logprobs if body.get("logprobs") else None
        return {"choices": [choice], "usage": {"prompt_tokens": len(prompt)}}

    @contextmanager
    def running(self):
        """Yield the URL of the API."""
        stand_in = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                body = json.loads(sent or "{}")
                stand_in.asked.append((self.path, body, self.headers.get("Authorization")))
                status, answer = stand_in.fault(self.path, body) or stand_in.answer(self.path, body)
                self.send_response(status)
                if status == 307:
                    self.send_header("Location", answer)
                self.end_headers()
                self.wfile.write(json.dumps(answer).encode())

            do_POST = do_GET

            def log_message(self, *_):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 64

            def handle_error(self, *_):  # a client that has given up
                pass

        with Server(("127.0.0.1", 0), Handler) as server:
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            try:
                yield f"http://127.0.0.1:{server.server_port}/v1"
            finally:
                server.shutdown()
