# The benchmark at a size that two CPU cores can finish.
model: distilbert/distilgpt2
methods: [frozen, probe, lora, curlora]
training: {epochs: 3, batch_size: 16}
tasks:
  - {name: mrpc, train: {limit: 1000}}
  - {name: sst2, train: {limit: 1000}}
  - {name: sentiment140, eval: {limit: 500, sample: balanced}}
perplexity: {source: wikitext2, max_tokens: 8192, window: 512}
