# The study at 125M, on 2.6B tokens of PG-19 a run. docs/study.md has its cost.
base: 125m+pg19
set:
  train: {steps: 10000, validate_every: 500}
  checkpoint: {keep: 1}
axes:
  arm:
    attention: {model.mixer: attention}
    widened: {model.mixer: attention, model.mlp_width: 3464}  # Cubit's parameter count.
    cubit: {}
    shared-key: {model.reference: key}
    deltaformer: {model.mixer: deltaformer}
    hybrid: {model.mixer: [cubit, attention]}
    local-linear: {model.mixer: local_linear}
  optimizer.learning_rate: [6e-4, 1.2e-3, 2.4e-3]
best_over: optimizer.learning_rate
seeds: [0, 1, 2, 3]  # The first only chooses the rate.
eval: {lengths: [1024, 2048, 4096]}
