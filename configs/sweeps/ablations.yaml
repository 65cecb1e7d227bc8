# The paper's ablations, and attention with an MLP that is wide enough to give it Cubit's parameter count.
base: 125m+arxiv
axes:
  arm:
    attention: {model.mixer: attention}
    widened: {model.mixer: attention, model.mlp_width: 3464}  # 4 width + (width + heads) / 2, to a multiple of 8.
    cubit: {}
    no-lrr: {model.lrr: false}
    shared-key: {model.reference: key}
seeds: [0, 1, 2]
eval: {lengths: [1024]}
