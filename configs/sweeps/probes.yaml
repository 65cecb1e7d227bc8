# The mixers on every probe, each at its own best rate, for a CPU. docs/study.md has the results.
base: probe
set:
  model: {implementation: dense}  # The fastest on rows this short.
  checkpoint: {keep: 1}
axes:
  arm:
    attention: {model.mixer: attention}
    widened: {model.mixer: attention, model.mlp_width: 97}  # Cubit's parameter count.
    cubit: {}
    shared-key: {model.reference: key}
    deltaformer: {model.mixer: deltaformer}
    hybrid: {model.mixer: [cubit, attention]}
    local-linear: {model.mixer: local_linear}
  data.path: ["probe://recall", "probe://overwrite", "probe://correlated", "probe://noisy", "probe://copy"]
  optimizer.learning_rate: [1e-3, 3e-3, 1e-2]
best_over: optimizer.learning_rate
seeds: [0, 1, 2, 3]  # The first only chooses the rate.
eval: {lengths: [36, 72]}
