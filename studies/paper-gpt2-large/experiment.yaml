# The preset `paper-gpt2` at rank 8.
published: gpt2-large
model: {name: openai-community/gpt2-large, dtype: float32}
methods:
  - {adapter: lora, rank: 8, init: rank}
  - {adapter: curlora, rank: 8, smoothing: 0.001, replacement: true}
  - frozen
training:
  batch_size: 32
  max_length: 256
  learning_rate: 2.5e-4
  head_learning_rate: 2.5e-4
  warmup_steps: 500
  adam_epsilon: 1e-6
  max_grad_norm: null
  shuffle: false
  dropout: true
  strip_text: false
  pair_separator: null
  readout: last_position
  padding_side: right
  head_bias: true
  head_init: uniform
  head_seed: 1311
tasks:
  # The cosine's length is epochs x the rows of the whole split, though it steps once a batch.
  - name: mrpc
    training: {epochs: 3, schedule_steps: 11004, eval_batch_size: 1}
  - name: sst2
    train: {limit: 5024, sample: first}
    training: {epochs: 3, schedule_steps: 202047, eval_batch_size: 1}
  - name: sentiment140
    eval: {limit: 1024, sample: first}
    labels: {0: negative, 2: negative, 4: positive}
    classes: [negative, positive, neutral]
    training: {epochs: 5, schedule: constant, eval_batch_size: 128}
  - name: sentiment140-balanced
    watch: true
    head: sentiment140
    eval: {builtin: sentiment140, split: train, limit: 2000, sample: balanced}
    label: sentiment
    labels: {0: negative, 4: positive}
    training: {eval_batch_size: 128}
perplexity:
  - {source: wikitext2, join: "", max_tokens: 256, window: 256}
  - {name: wikitext2-long, source: wikitext2, max_tokens: 32768}
