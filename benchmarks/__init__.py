"""Speed, scale and endurance. `python -m benchmarks --help` lists them."""
