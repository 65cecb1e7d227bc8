# PG-19: full-length books from Project Gutenberg, built beforehand with TensorFlow Datasets.
data:
  path: tfds://pg19
  text_field: book_text
