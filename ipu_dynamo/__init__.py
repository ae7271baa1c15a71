"""A PyTorch compiler and an emulated Graphcore IPU."""
