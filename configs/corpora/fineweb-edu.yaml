# FineWeb-Edu, the sample of 10B tokens: 28.5 GB of Parquet.
data:
  path: hf://datasets/HuggingFaceFW/fineweb-edu/sample/10BT/*.parquet
  stream: true
