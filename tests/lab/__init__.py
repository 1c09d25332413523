"""Real guests in private namespaces, for the tests, the demo and the benchmarks."""
