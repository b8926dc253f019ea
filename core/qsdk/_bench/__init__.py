"""Benchmarks: qsdk beside its peers, interleaved in one run, each checked before it is timed."""
