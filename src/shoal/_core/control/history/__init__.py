"""The history of ended tasks: `store.py` takes the owners' batches, and uses the other modules."""
