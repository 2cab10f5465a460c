"""Sends PyTorch's CPU tensors out of band. It is imported only where a value holds a tensor."""
