"""One module a toolchain. Each has functions of the form `build(job, **options)`, which run in a process of their own.

Such a function loads what it needs, does the work from model to file inside `with job.measured():`, and leaves its
files in `job.folder`. A peer's file gets a manifest like edgequant's, so that the same code runs and measures both.
"""
