"""A file against the simulation, and against the float model."""
