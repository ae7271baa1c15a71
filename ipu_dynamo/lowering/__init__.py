"""From functional graphs to a Program: op rules, scheduling, kernels and machine code."""
