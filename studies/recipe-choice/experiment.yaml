# Candidates for the recipe, on the rows and the seed of `frontier`: held-out training rows, and
# WikiText-2's validation part. Those with no strategy are also measured after `repair`:
#   python -m studies.collect recipe-choice runs/recipe-choice \
#     --repair lora-16 --repair "lora-16 lr=0.0005" --repair all-linear
model: distilbert/distilgpt2
methods:
  - frozen
  - lora
  - {name: lora-16 lr=0.0005, adapter: lora, learning_rate: 5e-4}
  - {name: all-linear, adapter: lora, target_modules: all-linear}
  - name: fresh w=10
    adapter: lora
    learning_rate: 5e-4
    strategy: [distill, {name: anchor, weight: 10, fresh: true}]
  - name: all-linear fresh w=10
    adapter: lora
    target_modules: all-linear
    learning_rate: 5e-4
    strategy: [distill, {name: anchor, weight: 10, fresh: true}]
training: {epochs: 3, batch_size: 16}
tasks:
  - {name: mrpc, train: {limit: 1000}, eval: null, holdout: 600}
  - {name: sst2, train: {limit: 1000}, eval: null, holdout: 900}
  - {name: sentiment140, eval: null, holdout: 150}
perplexity: {source: {builtin: wikitext2, split: validation}, max_tokens: 8192, window: 512}
