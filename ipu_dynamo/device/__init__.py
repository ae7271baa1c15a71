"""The emulated IPU: memory, streams, replicas, threads and counters."""
