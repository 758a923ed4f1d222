# Settings compared at the size of `quick`. Some are chosen here, so every score is of
# held-out training rows and the perplexity is of WikiText-2's validation part.
model: distilbert/distilgpt2
methods:
  - frozen
  - probe
  - name: lora-16+replay+anchor w=3
    adapter: lora
    strategy: [{name: replay, size: 2000, batch_size: 8}, {name: anchor, weight: 3, passages: 512}]
  - name: lora-16+distill+anchor w=10
    adapter: lora
    learning_rate: 5e-4
    strategy: [distill, {name: anchor, weight: 10, passages: 512}]
  - {adapter: lora, learning_rate: {sweep: [2.5e-4, 1.2e-4, 6e-5]}}
  - {adapter: curlora, learning_rate: {sweep: [2.5e-4, 1e-3, 3e-3]}}
  - {adapter: curlora, rank: 64, learning_rate: {sweep: [6e-5, 2.5e-4]}}
  # Set after seeing the first two remedies, and pilots on the same held-out rows.
  - name: lora-16+replay+anchor w=20
    adapter: lora
    learning_rate: 1e-3
    head_learning_rate: 3e-3
    strategy: [{name: replay, size: 2000, batch_size: 8}, {name: anchor, weight: 20, passages: 512}]
  - name: lora-16+distill+anchor w=20
    adapter: lora
    learning_rate: 1e-3
    head_learning_rate: 3e-3
    strategy: [{name: distill, weight: 10}, {name: anchor, weight: 20, passages: 512}]
training: {epochs: 3, batch_size: 16}
tasks:
  - {name: mrpc, train: {limit: 1000}, eval: null, holdout: 600}
  - {name: sst2, train: {limit: 1000}, eval: null, holdout: 900}
  - {name: sentiment140, eval: null, holdout: 150}
perplexity: {source: {builtin: wikitext2, split: validation}, max_tokens: 8192, window: 512}
