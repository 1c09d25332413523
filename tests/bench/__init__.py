"""The benchmarks. docs/performance.md says what each measures, and how."""
