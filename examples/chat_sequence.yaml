# A chat model learns sentiment, then question answering. Does it still judge grammar, which it
# never trains on, and what happens to its perplexity?
#
#     curlora run examples/chat_sequence.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
methods: [frozen, lora]
training: {epochs: 1, batch_size: 8, learning_rate: 1e-3, max_length: 192}
tasks:
  - name: sst2
    format: label_words
    chat: true
    prompt: "Is this review positive or negative?\n{sentence}"
    train: {limit: 160}
    eval: {limit: 100}
  - name: squad
    chat: true
    prompt: "{context}\n\nAnswer in a few words: {question}"
    max_new_tokens: 12
    train: {limit: 96}
    eval: {limit: 40}
  - name: cola
    watch: true
    chat: true
    eval: {limit: 100}
perplexity: {source: wikitext2, max_tokens: 2048, window: 512}
