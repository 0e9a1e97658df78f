"""The papers' figures and tables, benchmarks and worked examples."""
