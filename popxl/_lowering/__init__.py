"""From graphs to a plan: `flatten` inlines calls and resolves aliases, and `planning` captures what is left."""
