# Seven small byte-level models on novels, each at its own best rate, for a CPU. docs/study.md has the results.
# Give it data.path and data.validation_path.
base: demo
set:
  model: {width: 64}
  data: {tokenizer: bytes, seq_len: 1024, batch_size: 2, validation_tokens: 262144}
  train: {steps: 1536, log_every: 32, validate_every: 128, validation_batches: 16}
  checkpoint: {every: 512, keep: 1}
axes:
  arm:
    attention: {model.mixer: attention}
    widened: {model.mixer: attention, model.mlp_width: 289}  # Cubit's parameter count.
    cubit: {}
    shared-key: {model.reference: key}
    deltaformer: {model.mixer: deltaformer}
    hybrid: {model.mixer: [cubit, attention]}
    local-linear: {model.mixer: local_linear}
  optimizer.learning_rate: [3e-3, 6e-3, 1.2e-2, 2.4e-2]
best_over: optimizer.learning_rate
seeds: [0, 1, 2, 3, 4, 5, 6, 7]  # The first only chooses the rate.
eval: {lengths: [1024, 2048, 4096]}
