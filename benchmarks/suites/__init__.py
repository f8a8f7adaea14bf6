"""Every module here is a suite, found by its name. It has:

- a docstring, printed above its tables;
- `WORKLOADS`, the names that it runs on, which need not be those of workloads.py;
- `run(case: Case)`, called for each of them, which yields `(table title, {column: value})`.

`case.ours` compiles a workload with edgequant. `case.build` and `case.peer` run any other function in a fresh process,
be it a tool's or the suite's own. A float is printed with one decimal; give a string for another form.
"""
