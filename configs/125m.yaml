# The defaults are this size. Cubit's own hyperparameters were not available: these are from an
# experiment in the same first author's DAPE repository, with its 32 sequences a GPU on eight GPUs.
data: {tokenizer: openai-community/gpt2, batch_size: 256}
