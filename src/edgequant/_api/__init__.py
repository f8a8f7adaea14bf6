"""The public functions: arguments in, Options out."""
