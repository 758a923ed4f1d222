# The recipe is `lora`, then `repair`. These evaluation rows and seeds had no part in choosing it.
# `repair` checks its work on the `dev` rows, which leave 1,000 of MRPC and of SST-2 to train on.
model: distilbert/distilgpt2
seeds: [4, 5, 6, 7, 8]
methods: [frozen, probe, lora]
training: {epochs: 3, batch_size: 16}
dev: 0.2
tasks:
  - {name: mrpc, train: {limit: 1250}}
  - {name: sst2, train: {limit: 1250}}
  - {name: sentiment140, eval: {limit: 2000, sample: balanced}}
perplexity: {source: wikitext2, max_tokens: 8192, window: 512}
