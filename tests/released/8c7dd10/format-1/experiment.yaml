model: ./model
methods:
  - probe
  - {name: cur, adapter: curlora, rank: 2, strategy: [replay, {name: ewc, rows: 4}]}
  - {name: olora, adapter: lora, rank: 2, strategy: orthogonal}
training: {epochs: 2, batch_size: 4, learning_rate: 0.01, max_length: 32}
perplexity: {source: prose.txt, window: 16}
dev: 3
tasks:
  - {name: mood, train: mood-train.jsonl, eval: mood-eval.jsonl}
  - {name: size, train: size-train.jsonl, eval: size-eval.jsonl, format: label_words}
