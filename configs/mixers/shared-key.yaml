# Cubit that solves with its keys, as in 125m+shared-key. It has fewer weights, and the lowest loss in docs/study.md.
model: {mixer: cubit, reference: key}
