"""A writer and a runner for each file format. Vendor packages are imported only here."""
