# The supervised protocol of Hamilton, Ying and Leskovec (2017). Use it with --config.
aggregator: mean
fanouts: [25, 10]
dim: 256
batch-size: 512
learning-rate: 0.01
epochs: 10
inductive: true
