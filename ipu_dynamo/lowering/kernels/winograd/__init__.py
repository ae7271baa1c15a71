"""Winograd's convolution: a guarded kernel for everyone, and larger tiles for those who allow reduced precision."""
