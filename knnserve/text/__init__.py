"""The encoding of text as numbers: n-gram TF-IDF, a learned table and a static embedding."""
