# FineWeb-Edu, the sample of 100B tokens.
data:
  path: hf://datasets/HuggingFaceFW/fineweb-edu/sample/100BT/*.parquet
  stream: true
