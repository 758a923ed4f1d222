# The `banking77` preset, with a larger memory, joint training, and the head-or-model split.
model: sentence-transformers/all-MiniLM-L6-v2
methods:
  - ridge
  - lora
  - {adapter: lora, strategy: joint}
  - {adapter: lora, strategy: {name: replay, size: {sweep: [200, 1540]}}}
training: {epochs: 2, learning_rate: 1.0e-3, head_learning_rate: 1.0e-2}
tasks:
  - {name: banking77, split_by_class: 7}
refit_heads: true
perplexity: null # this model has no masked-token head
