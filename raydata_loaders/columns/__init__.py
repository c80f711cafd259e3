"""What the columns of every kind share: types, classes, tokenizers and blobs."""
