# A small model on associative recall: a few minutes on two cores. data.path=probe://NAME chooses another task.
model: {layers: 2, width: 64, heads: 2, mlp_width: 64, tie_embeddings: true, qk_norm: true}
data: {path: "probe://recall", seq_len: 36, batch_size: 64}
optimizer: {name: muon, learning_rate: 3e-3, warmup: 0.05, warmup_steps: 50}
train: {steps: 1000, log_every: 50, validate_every: 250}
