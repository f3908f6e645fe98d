"""A/B benchmarks over a pool of machines. Try ``python -m samples.benchmark_jobs demo``."""
