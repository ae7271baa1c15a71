"""The parts of the runner, written in the loop IR."""
