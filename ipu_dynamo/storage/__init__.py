"""What the stored formats share. docs/formats.md describes them, and every later release must open them."""
