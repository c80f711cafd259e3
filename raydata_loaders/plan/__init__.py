"""Which samples form which batch, and who takes it: NumPy arithmetic with no I/O and no Ray."""
