"""The accumulator protocol: stores, distributed synchronization, padding and checkpoints."""
