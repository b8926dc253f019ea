"""The conformance suite: cases, a float64 oracle, and a runner that outlives any backend."""
