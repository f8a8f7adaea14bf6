"""TFLite Micro's kernels on a device, which a host does not run: the forms that suit them, and their arena."""
