# GPT-2's perplexity on all of WikiText-2. An experiment needs a task, so a few rows are watched.
model: openai-community/gpt2
methods: [frozen]
tasks:
  - {name: sst2, watch: true, eval: {limit: 100}}
perplexity: {source: wikitext2, window: 1024}
