"""Where the error comes from, and which layers deserve more bits."""
