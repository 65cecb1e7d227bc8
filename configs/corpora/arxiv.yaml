# The openly licensed arXiv papers of the Common Pile.
data:
  path: hf://datasets/common-pile/arxiv_papers_filtered/arxiv-papers-*.json.gz
