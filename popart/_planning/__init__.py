"""From a model, a data flow and options to the plan of one run."""
