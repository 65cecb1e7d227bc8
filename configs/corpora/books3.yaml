# Books3, from your own copy of the Pile: set data.path to it. pg19 is the open stand-in.
data:
  path: the-pile/train/*.jsonl.zst
  filter: meta.pile_set_name=Books3
