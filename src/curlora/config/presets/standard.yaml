# The whole benchmark.
model: openai-community/gpt2
methods: [frozen, probe, lora, curlora]
training: {batch_size: 32}
tasks:
  - name: mrpc
    training: {epochs: 3, schedule: cosine}
  - name: sst2
    train: {limit: 5000}
    training: {epochs: 5, schedule: constant}
  - name: sentiment140
    eval: {limit: 2000, sample: balanced}
    training: {epochs: 5, schedule: constant}
perplexity: {source: wikitext2, window: 1024}
