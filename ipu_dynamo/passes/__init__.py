"""Graph passes: FX in, FX out."""
