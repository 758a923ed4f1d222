# The recipe beside the baselines, on the evaluation rows of `quick` and on seeds that played no
# part in choosing it.
model: distilbert/distilgpt2
seeds: [1, 2, 3]
methods:
  - frozen
  - probe
  - name: recipe
    adapter: lora
    learning_rate: 5e-4
    strategy: [distill, {name: anchor, weight: 10, passages: 512}]
  - lora
  - curlora
training: {epochs: 3, batch_size: 16}
tasks:
  - {name: mrpc, train: {limit: 1000}}
  - {name: sst2, train: {limit: 1000}}
  - {name: sentiment140, eval: {limit: 500, sample: balanced}}
perplexity: {source: wikitext2, max_tokens: 8192, window: 512}
