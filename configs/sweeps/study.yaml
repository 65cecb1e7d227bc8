# Five small byte-level models at two training lengths and equal tokens, for a CPU. Give it data.path.
base: demo
set:
  data.tokenizer: bytes
  data.validation_fraction: 0.1  # Passages of books are then long enough for the longest windows.
  train.steps: 200
  train.log_every: 5
axes:
  arm:
    attention: {model.mixer: attention}
    cubit: {}
    no-lrr: {model.lrr: false}
    shared-key: {model.reference: key}
    deltaformer: {model.mixer: deltaformer}
  length:
    128: {data.seq_len: 128, data.batch_size: 32}
    1024: {data.seq_len: 1024, data.batch_size: 4}
seeds: [0, 1, 2]
eval: {lengths: [128, 1024, 2048], max_tokens: 131072}
