"""The manifests of speech corpora, and the headers and frames of sound files."""
