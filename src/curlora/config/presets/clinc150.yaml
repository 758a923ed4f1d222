# CLINC150's 150 intents and its out-of-scope class (Larson et al., 2019), about 15 at a time.
model: sentence-transformers/all-MiniLM-L6-v2
methods:
  - ridge
  - lora
  - {adapter: lora, strategy: replay}
training: {epochs: 2, learning_rate: 1.0e-3, head_learning_rate: 1.0e-2}
tasks:
  - {name: clinc150, split_by_class: 10}
perplexity: null # this model has no masked-token head
