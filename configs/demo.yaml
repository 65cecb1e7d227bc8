# A small byte-level model on Python's standard library: a minute or two on two cores, with no download.
model: {layers: 2, width: 128, heads: 2}
data: {seq_len: 256, batch_size: 8, validation_tokens: 131072}
optimizer: {learning_rate: 3e-3, warmup: 0.05, warmup_steps: 10}
train: {steps: 400, log_every: 20, validate_every: 100}
checkpoint: {every: 100}
