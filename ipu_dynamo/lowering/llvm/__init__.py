"""From the loop IR to loaded machine code."""
