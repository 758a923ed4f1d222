# A chat model learns three jobs in turn; `python -m studies.chat.jobs DATA_DIR` writes their rows.
# The settings were chosen on held-out training rows, with seed 0.
model: HuggingFaceTB/SmolLM2-135M-Instruct
seeds: [1, 2, 3]
methods:
  - frozen
  - &lora {name: lora-16, adapter: lora, alpha: 2, target_modules: all-linear, learning_rate: 5e-4}
  - <<: *lora
    name: lora-16+distill+anchor
    strategy:
      - {name: distill, weight: 0.25}
      - {name: anchor, chat: true, fresh: true, length: 8, batch_size: 4}
  - {adapter: curlora, rank: 32, target_modules: all-linear, learning_rate: 1e-3}
  - {<<: *lora, name: lora-16 at half the rate, learning_rate: 2.5e-4}
training: {epochs: 1, batch_size: 8, max_length: 192}
dev: 48 # `repair` checks itself on these, which leaves 256 rows to train on
tasks:
  - &job
    name: topic
    train: {path: data/topic-train.jsonl, limit: 304}
    eval: {path: data/topic-test.jsonl, limit: 150}
    messages: [prompt, completion]
    metric: exact_match
    max_new_tokens: 12
  - <<: *job
    name: mood
    train: {path: data/mood-train.jsonl, limit: 304}
    eval: {path: data/mood-test.jsonl, limit: 150}
  - <<: *job
    name: kind
    train: {path: data/kind-train.jsonl, limit: 304}
    eval: {path: data/kind-test.jsonl, limit: 150}
perplexity: null
