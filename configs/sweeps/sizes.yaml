# The paper's three sizes, on equal tokens.
base: fineweb-edu-100bt
axes:
  mixer:
    attention: {model.mixer: attention}
    cubit: {}
    deltaformer: {model.mixer: deltaformer}
  size: {125m: 125m, 350m: 350m, 1.3b: 1.3b}
seeds: [0, 1, 2]
eval: {lengths: [1024]}
