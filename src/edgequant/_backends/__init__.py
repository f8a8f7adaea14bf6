"""One folder a back end: its writer, its checks and its runtime. Vendors' packages are imported only here."""
