import sys

import pytest

import edgequant as eq
from edgequant._backends.vendor import python_command, run_vendor


def run(code, timeout=60):
    return run_vendor("The tool", [sys.executable, "-S", "-u", "-c", code], timeout=timeout, advice="Try again.")


def test_both_streams_come_back_and_neither_is_printed(capfd):
    assert run("import os; os.write(1, b'out '); os.write(2, b'err \\xff')") == "out err \ufffd"
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(("ending", "cause"), [("os._exit(3)", "exit status 3"), ("os.kill(os.getpid(), 9)", "killed")])
def test_a_failure_is_an_error_with_the_end_of_the_log(ending, cause):
    with pytest.raises(eq.Error, match=f"(?s)The tool .*{cause}.*Try again.*line 999") as caught:
        run(f"import os; [print('line', i) for i in range(1000)]; {ending}")
    assert "line 500" not in str(caught.value)


def test_a_traceback_is_cut_to_its_exception():
    with pytest.raises(eq.Error, match=r"Its log ends:\n  loading\n  ValueError: no such layer$"):
        run("print('loading'); raise ValueError('no such layer')")


def test_a_hang_is_stopped():
    with pytest.raises(eq.Error, match=r"did not finish in 0\.2 s"):
        run("import time; time.sleep(600)", timeout=0.2)


def test_a_missing_program(tmp_path):
    with pytest.raises(eq.Error, match="could not be started"):
        run_vendor("The tool", [tmp_path / "absent"], timeout=1)


@pytest.mark.parametrize("package", ["no_such_vendor", "no_such_vendor.tool"])
def test_a_missing_package_names_the_extra(package):
    with pytest.raises(eq.Error, match=r"pip install .\.\[arm\]"):
        python_command(package, extra="arm", purpose="Compiling")
