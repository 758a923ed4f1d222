model: {name: ../model}
methods:
- probe
- name: cur
  adapter: curlora
  rank: 2
  strategy:
  - replay
  - {name: ewc, rows: 4}
- {name: olora, adapter: lora, rank: 2, strategy: orthogonal}
training: {epochs: 2, batch_size: 4, learning_rate: 0.01, max_length: 32}
perplexity:
- source: {path: ../prose.txt}
  window: 16
dev: 3
tasks:
- name: mood
  train: {path: ../mood-train.jsonl}
  eval: {path: ../mood-eval.jsonl}
- name: size
  format: label_words
  train: {path: ../size-train.jsonl}
  eval: {path: ../size-eval.jsonl}
