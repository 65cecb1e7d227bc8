# The paper's training lengths, each at 262,144 tokens a step.
base: 125m+arxiv
axes:
  mixer:
    attention: {model.mixer: attention}
    cubit: {}
    deltaformer: {model.mixer: deltaformer}
  length:
    512: {data.seq_len: 512, data.batch_size: 512}
    1024: {data.seq_len: 1024, data.batch_size: 256}
    2048: {data.seq_len: 2048, data.batch_size: 128}
    4096: {data.seq_len: 4096, data.batch_size: 64}
    8192: {data.seq_len: 8192, data.batch_size: 32}
seeds: [0, 1, 2]
eval: {lengths: [512, 1024, 2048, 4096, 8192], last: 256}
