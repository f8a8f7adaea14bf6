"""The one flow from options to a report."""
