"""Decisions about whole blocks of tasks: what fuses, what runs once, what is written in place, and where."""
