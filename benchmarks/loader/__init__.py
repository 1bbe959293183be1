"""Our loader beside its peers, interleaved, on the same cores, data and simulator."""
