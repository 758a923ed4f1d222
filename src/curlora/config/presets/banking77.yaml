# Banking77's 77 intents (Casanueva et al., 2020), 11 at a time.
model: sentence-transformers/all-MiniLM-L6-v2
methods:
  - ridge
  - lora
  - {adapter: lora, strategy: replay}
training: {epochs: 2, learning_rate: 1.0e-3, head_learning_rate: 1.0e-2}
tasks:
  - {name: banking77, split_by_class: 7}
perplexity: null # this model has no masked-token head
