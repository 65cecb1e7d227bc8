# The paper's three mixers on its three corpora. Books3 needs your own copy: --only books3 data.path=...
base: 125m
axes:
  mixer:
    attention: {model.mixer: attention}
    cubit: {}
    deltaformer: {model.mixer: deltaformer}
  corpus: {arxiv: arxiv, books3: books3, fineweb-edu: fineweb-edu}
seeds: [0, 1, 2]
eval: {lengths: [1024]}
