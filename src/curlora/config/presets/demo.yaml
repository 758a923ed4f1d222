note: >-
  This is a demonstration on a few hundred model-written, model-labelled rows. For the real
  benchmark, run `curlora run quick`.
model: distilbert/distilgpt2
methods: [frozen, probe, lora, curlora]
training: {epochs: 3, batch_size: 8, learning_rate: 1e-3}
tasks:
  - name: replies
    train: demo/replies-train.jsonl
    eval: demo/replies-eval.jsonl
    text: [request, reply]
  - name: reviews
    train: demo/reviews-train.jsonl
    eval: demo/reviews-eval.jsonl
  - name: messages
    train: demo/messages-train.jsonl
    eval: demo/messages-eval.jsonl
perplexity: {source: demo/prose.txt, window: 256}
