# Size and rate are from the DAPE repository, where they are not an experiment's.
base: 350m
model: {width: 2048}
optimizer: {learning_rate: 2e-4}
