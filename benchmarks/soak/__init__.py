"""The soak: `python -m benchmarks.soak STANDIN`."""
