"""TOSA: a writer from the integer graph."""
