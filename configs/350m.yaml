# Size and rate are from the DAPE repository, where they are not an experiment's.
base: 125m
model: {layers: 24, width: 1024, heads: 16}
optimizer: {learning_rate: 3e-4}
