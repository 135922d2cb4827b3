"""hmlp inside other people's programs: threads, fork, Ctrl-C, progress bars and the disk cache."""

import io
import math
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import threading
import weakref
from operator import add
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import hmlp
from hmlp.gkmx import job, launch, progress
from hmlp.gkmx.settings import current
from hmlp.jit import compiler, limits

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

PRELUDE = """
import math, multiprocessing, operator, os, sys, threading, time
import numpy as np, numba, hmlp

def check(seed):
    A = np.random.default_rng(seed).integers(0, 99, (150, 150)).astype(float)
    with hmlp.options(threads=2):
        assert (hmlp.gkmm("N", "N", A, A, op1=min, op2=hmlp.add) == (A[:, :, None] + A).min(axis=1)).all()
    return seed
"""


def start(folder, source, **environment):
    script = folder / "script.py"
    script.write_text(PRELUDE + "\nif __name__ == '__main__':\n" + textwrap.indent(textwrap.dedent(source), "    "))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, script], env=os.environ | environment, **pipes)


def finish(process):
    try:
        output, errors = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output.split()


@needs_fork
@pytest.mark.parametrize("layer", ["omp", "tbb", "workqueue"])
def test_python_threads_then_fork_and_spawn(tmp_path, layer):
    source = """
        from concurrent.futures import ThreadPoolExecutor
        try:
            numba.get_num_threads() if os.environ["NUMBA_THREADING_LAYER"] == "tbb" else None
        except ValueError:
            print("missing"), sys.exit()
        with ThreadPoolExecutor(4) as pool:
            print(sum(pool.map(check, range(40))))
        print(numba.threading_layer())
        for method in ("fork", "spawn"):
            with multiprocessing.get_context(method).Pool(2) as pool:
                print(sum(pool.map(check, range(5))))
        if not (child := os.fork()):
            os._exit(check(7))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    output = finish(start(tmp_path, source, NUMBA_THREADING_LAYER=layer))
    if output == ["missing"]:
        pytest.skip("Numba cannot load TBB here")
    assert output == ["780", layer, "10", "10", "7"]


@needs_fork
def test_fork_while_another_thread_compiles(tmp_path):
    source = """
        def compile_many():
            for power in range(1, 60):
                op = eval("lambda a, b: " + "abs(" * power + "a" + " - b)" * power)
                hmlp.gkmm("N", "N", np.ones((2, 2)), np.ones((2, 2)), op2=op)
        thread = threading.Thread(target=compile_many, daemon=True)
        thread.start()
        for _ in range(6):
            time.sleep(0.02)
            if not (child := os.fork()):
                os._exit(check(3))
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        sys.stdout.flush(), os._exit(0)
    """
    assert finish(start(tmp_path, source)) == ["3"] * 6


def test_joblib_workers(tmp_path):
    pytest.importorskip("joblib")
    source = """
        from joblib import Parallel, delayed
        check(0)
        for backend in ("loky", "threading", "multiprocessing"):
            print(sum(Parallel(2, backend=backend)(delayed(check)(seed) for seed in range(4))))
    """
    assert finish(start(tmp_path, source)) == ["6"] * 3


def test_the_hosts_settings_are_left_alone(tmp_path):
    source = """
        from numba.np.ufunc import parallel
        hmlp.matmul(np.ones((20, 20)), np.ones((20, 20)))
        print(parallel._is_initialized, any(name in sys.modules for name in ("sklearn", "dask", "tqdm")))
        check(0)
        print(parallel._is_initialized, multiprocessing.get_start_method(allow_none=True))
    """
    assert finish(start(tmp_path, source)) == ["False", "False", "True", "None"]


def test_a_progress_bar_leaves_the_start_method_open_and_no_thread_behind(tmp_path):
    source = """
        with hmlp.options(progress=True):
            hmlp.matmul(np.ones((20, 20)), np.ones((20, 20)))
        print("tqdm" in sys.modules, threading.active_count(), multiprocessing.get_start_method(allow_none=True))
    """
    assert finish(start(tmp_path, source)) == ["True", "1", "None"]


@pytest.mark.parametrize("has_threadpoolctl", [True, False])
def test_pytorchs_thread_count_survives_the_first_large_call(tmp_path, has_threadpoolctl):
    pytest.importorskip("torch")
    source = f"""
        import torch
        hmlp.gkmx.host_threads._HAS_THREADPOOLCTL = {has_threadpoolctl}
        torch.set_num_threads(1), torch.get_num_threads()
        check(0)
        print(torch.get_num_threads())
    """
    assert finish(start(tmp_path, source, NUMBA_NUM_THREADS="2")) == ["1"]


def test_threadpoolctl_limits_the_default_threads():
    def threads():
        return hmlp.explain(hmlp.gkmm, "N", "N", endless(900, 900), endless(900, 900)).threads

    if (before := threads()) == 1:
        pytest.skip("needs two cores")
    with threadpool_limits(1):
        assert threads() == 1
        with hmlp.options(threads=2):
            assert threads() == 2
    assert threads() == before


@pytest.mark.parametrize(
    ("memberships", "files"),
    [
        (
            "0::/slice/job/step",
            {
                "slice/cpu.max": "800000 100000",
                "slice/memory.max": "5000",
                "slice/job/cpu.max": "250000 100000",
                "slice/job/memory.max": "7000",
                "slice/job/step/cpu.max": "max 100000",
                "slice/job/step/memory.max": "max",
                "slice/other/cpu.max": "100000 100000",
            },
        ),
        (
            "4:memory:/job\n3:cpuset:/other\n2:cpu,cpuacct:/job\n0::/",
            {
                "cpu/cpu.cfs_quota_us": "-1",
                "cpu/cpu.cfs_period_us": "100000",
                "cpu/job/cpu.cfs_quota_us": "150000",
                "cpu/job/cpu.cfs_period_us": "50000",
                "memory/job/memory.limit_in_bytes": "5000",
                "memory/other/memory.limit_in_bytes": "1",
            },
        ),
        ("0::/a/path/outside/the/container", {"cpu.max": "300000 100000", "memory.max": "5000"}),
    ],
    ids=["version 2", "version 1", "container"],
)
def test_the_tightest_enclosing_control_group_sets_the_limits(tmp_path, monkeypatch, memberships, files):
    for name, text in {"memberships": memberships, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(limits, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(limits, "_MOUNT", tmp_path)
    assert (limits.cpu_limit.__wrapped__(), limits.memory_limit.__wrapped__()) == (3, 5000)


def test_everything_compiles_while_numbas_jit_is_disabled(tmp_path):
    source = """
        print(check(1), hmlp.knn(np.arange(6.0)[:, None] ** 2, k=2)[1][5, 0], numba.njit(check) is check)
    """
    environment = {"NUMBA_DISABLE_JIT": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    assert finish(start(tmp_path, source, **environment)) == ["1", "4", "True"]


def test_calls_on_the_private_pool_while_python_shuts_down(tmp_path):
    source = """
        import atexit
        def solve():
            with hmlp.options(threads=2):
                print(check(1), hmlp.blas.trsm(1.0, 2 * np.eye(256), np.ones((256, 256))).sum(), flush=True)
        threading.Thread(target=lambda: (threading.main_thread().join(), solve())).start()
        atexit.register(solve)
    """
    assert finish(start(tmp_path, source, NUMBA_THREADING_LAYER="workqueue")) == ["1", "32768.0"] * 2


def test_the_caller_does_the_pools_work_when_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    done = []
    monkeypatch.setattr(launch, "_idle", [])
    monkeypatch.setattr(threading.Thread, "start", refuse)
    launch.on_pool(done.append, 3)
    assert done == [0, 1, 2]


def test_the_pool_passes_errors_on_and_keeps_nothing_alive():
    meeting = threading.Barrier(3, timeout=60)

    def work(worker):
        meeting.wait()
        return 1 / (worker - 2)

    with pytest.raises(ZeroDivisionError):
        launch.on_pool(work, 3)
    reference = weakref.ref(idle := lambda worker: None)
    launch.on_pool(idle, 3)
    del idle
    assert reference() is None


def test_threads_default_to_the_limit_in_the_environment_and_options_stay_on_their_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    seen = []
    with hmlp.options(threads=5), hmlp.options(progress=False):
        other = threading.Thread(target=lambda: seen.append(current().threads))
        other.start()
        other.join()
        assert (current().threads, seen) == (5, [1])
    assert current().threads == 1


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: hmlp.options(threads=0), ValueError, "threads must be positive"),
        (lambda: hmlp.options(threads=1.5), TypeError, "threads must be an integer"),
        (lambda: hmlp.options(blocking={"kc": 8}), TypeError, "blocking must be"),
        (lambda: hmlp.options(progress="yes"), TypeError, "progress must be"),
        (lambda: hmlp.Blocking(kc=-1), ValueError, "kc must be positive"),
        (lambda: hmlp.Blocking(nr=1000), ValueError, "nr must be positive and at most 64"),
        (lambda: hmlp.Blocking(nr=8, nc=12), ValueError, "nc must be a multiple of nr"),
    ],
)
def test_bad_options(make, error, words):
    with pytest.raises(error, match=words):
        make()


def endless(*shape):
    return np.broadcast_to(np.random.default_rng(0).random(shape[-1]), shape)


def slow_scalar(v):
    while v < 1e5:
        v += 1
    return v


# Each runs for minutes at least, so a call that ignored the signal would not come back in time.
LONG_CALLS = {
    "kernel_sum": lambda n: hmlp.kernel_sum(endless(n, 3)),
    "knn": lambda n: hmlp.knn(endless(n, 3), k=2, metric="cityblock"),
    "one row": lambda n: hmlp.gkrm("N", "T", endless(1, 3), endless(n * n, 3), opreduce=lambda c, x: x - c, init_c=0),
    "one element": lambda n: hmlp.gkmm(
        "N", "N", np.broadcast_to(1.0, n * n), np.broadcast_to(1.0, n * n), op1=lambda v, t: t - v, init_v=0
    ),
    "scalar op": lambda n: hmlp.gkrm("N", "T", endless(n, 3), endless(n, 3), opkernel=slow_scalar),
}


@pytest.mark.filterwarnings("ignore::hmlp.PerformanceWarning")
@pytest.mark.parametrize("name", LONG_CALLS)
def test_ctrl_c_ends_a_long_call_and_the_next_one_is_right(name):
    before = LONG_CALLS[name](5)
    timer = threading.Timer(0.7, signal.raise_signal, [signal.SIGINT])  # It can only fire if the GIL is free.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            LONG_CALLS[name](2_000_000)
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, handler)
    np.testing.assert_equal(LONG_CALLS[name](5), before)


def test_ctrl_c_in_a_compilers_finaliser_arrives_and_leaves_no_lock_held(monkeypatch):
    def product():
        return hmlp.gkmm("N", "N", np.ones((2, 2)), np.ones((2, 2)), op2=lambda a, b: abs(a - 3 * b) * a)[0, 0]

    product()
    job.compiled.cache_clear()
    results, dispose = [], llvm.ModuleRef._dispose
    other = threading.Thread(target=lambda: (job.compiled.cache_clear(), results.append(product())), daemon=True)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(llvm.ModuleRef, "_dispose", lambda self: (signal.raise_signal(signal.SIGINT), dispose(self)))
            product()
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, handler)
    other.start()
    other.join(120)
    assert results == [4]


@pytest.mark.skipif(os.name != "posix", reason="needs sigaction")
def test_compiling_keeps_a_c_librarys_handler_of_ctrl_c(tmp_path):
    source = """
        import faulthandler, signal
        signal.signal(signal.SIGINT, lambda *_: print("python"))
        faulthandler.register(signal.SIGINT, sys.stdout, all_threads=False, chain=True)
        check(0)
        signal.raise_signal(signal.SIGINT)
    """
    output = finish(start(tmp_path, source))
    assert (output[0], output[-1]) == ("Stack", "python")


@pytest.mark.parametrize("threads", [1, 3])
def test_returning_to_python_after_every_step_changes_nothing(monkeypatch, threads):
    X = np.random.default_rng(0).random((90, 40), dtype="f4")

    def results():
        with hmlp.options(threads=threads, blocking=hmlp.Blocking(mc=12, nc=16, kc=7)):
            sums = hmlp.gkrm("N", "T", X, X, opkernel=lambda v: math.exp(-v))
            return hmlp.matmul(X, X.T), sums, hmlp.knn(X, k=3), hmlp.radius_neighbors(X, radius=2.4).toarray()

    whole, launches = results(), []
    monkeypatch.setattr(job, "FIRST_BUDGET", 1)
    monkeypatch.setattr(job, "SLICE_SECONDS", 0)
    monkeypatch.setattr(job, "launch", lambda *args: (launches.append(1), launch.launch(*args)))
    np.testing.assert_equal(results(), whole)
    assert len(launches) > 100


@pytest.mark.parametrize(
    ("terminal", "delay", "chosen", "shown"),
    [
        (True, 0, None, True),
        (True, 60, None, False),
        (False, 0, None, False),
        (True, 0, False, False),
        (False, 60, True, True),
    ],
)
def test_progress_bar(monkeypatch, terminal, delay, chosen, shown):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "DELAY", delay)
    with hmlp.options(progress=chosen):
        hmlp.kernel_sum(endless(50, 3))
    assert ("100%" in stream.getvalue()) if shown else not stream.getvalue()


@pytest.mark.parametrize("shape", [(30_000, 2), (2, 15_000, 2)])
def test_a_call_that_skips_pairs_shows_one_bar(capsys, shape):
    X = np.random.default_rng(0).random(shape)
    call = lambda x, y: np.exp(np.cos(x[0])) * (abs(x - y).sum() < 0.01), X, None, "sum"
    with hmlp.options(progress=True):
        assert hmlp.explain(hmlp.pairwise, *call).skips and not capsys.readouterr().err
        hmlp.pairwise(*call)
    shown = capsys.readouterr().err
    assert shown.count("\n") == 1 and "100%" in shown


def test_machine_code_is_freed_when_its_kernel_leaves_the_cache(monkeypatch):
    made, compile_ = [], job.Compiled
    monkeypatch.setattr(job, "Compiled", lambda *args: made.append(weakref.ref(code := compile_(*args))) or code)
    job.compiled.cache_clear()
    ones = np.ones((2, 2))
    assert hmlp.gkmm("N", "N", ones, ones, op2=add)[0, 0] == 4
    assert made[0]() is not None and job.compiled.cache_info().maxsize
    engine = compiler._engines[made[0]]
    job.compiled.cache_clear()
    assert made[0]() is None
    assert hmlp.gkmm("N", "N", ones, ones, op2=add)[0, 0] == 4
    assert engine.closed


def test_the_disk_cache_under_a_cold_crowd_and_after_damage(tmp_path):
    source = """
        from numba.core import event
        with event.install_recorder("numba:run_pass") as passes:
            print(check(1), bool(passes.buffer))
    """
    cache = {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    scripts = [tmp_path / str(n) for n in range(8)]
    crowd = [start(folder, source, **cache) for folder in scripts if not folder.mkdir()]
    assert [finish(process)[0] for process in crowd] == ["1"] * 8
    assert finish(start(tmp_path, source, **cache)) == ["1", "False"]

    first, second, *rest = files = sorted((tmp_path / "cache" / "hmlp").iterdir())
    first.write_bytes(first.read_bytes()[:1000])
    second.write_bytes(second.read_bytes()[:-99] + bytes(99))
    for file in rest:
        file.write_bytes(b"")
    assert finish(start(tmp_path, source, **cache)) == ["1", "True"]
    assert finish(start(tmp_path, source, **cache)) == ["1", "False"]
    assert sorted((tmp_path / "cache" / "hmlp").iterdir()) == files


def test_a_cache_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    assert finish(start(tmp_path, "print(check(1))", NUMBA_CACHE_DIR=str(tmp_path / "file" / "below"))) == ["1"]


CALLEE = """
import collections
from numba.extending import intrinsic
from hmlp.jit.compiled import internal
VALUE = {0}
Record = collections.namedtuple("Record", "field")
record = Record({1})
@internal
def function(default={2}):
    return {3} + default
def constant(number):
    @intrinsic
    def emit(typer):
        from numba import int64
        return int64(), lambda context, *_: context.get_constant(int64, number)
    return emit
emitted = constant({4})
"""


def test_any_change_to_a_callee_in_another_module_makes_the_cache_stale(tmp_path):
    source = f"""
        import importlib, pathlib
        sys.dont_write_bytecode = True
        hmlp.__path__.append({str(tmp_path)!r})
        from hmlp import callee, caller
        for changed in range(6):
            text = {CALLEE!r}.format(*(1 + (n < changed) for n in range(5)))
            pathlib.Path(callee.__file__).write_text(text)
            importlib.reload(callee), importlib.reload(caller)
            print(caller.total())
    """
    (tmp_path / "callee.py").touch()
    (tmp_path / "caller.py").write_text(
        "from hmlp import callee\nfrom hmlp.jit.compiled import cached\n@cached\n"
        "def total(): return callee.VALUE + callee.record.field + callee.function() + callee.emitted()"
    )
    assert finish(start(tmp_path, source, NUMBA_CACHE_DIR=str(tmp_path))) == ["5", "6", "7", "8", "9", "10"]


def test_an_upgrade_between_import_and_the_first_call_leaves_no_stale_code(tmp_path):
    shutil.copytree(Path(hmlp.__file__).parent, tmp_path / "hmlp", ignore=shutil.ignore_patterns("__pycache__"))
    (table,) = [file for file in tmp_path.rglob("*.py") if b"\n    values: Slots" in file.read_bytes()]
    upgraded = table.read_bytes().replace(b"\n    values: Slots", b"\n    spare: int\n    values: Slots")
    source = f"""
        import pathlib
        assert hmlp.__file__.startswith({str(tmp_path)!r})
        pathlib.Path({str(table)!r}).write_bytes({upgraded!r})
        print(*np.unique(hmlp.matmul(np.ones((40, 40)), np.ones((40, 40)))))
    """
    for _ in range(2):
        assert finish(start(tmp_path, source, NUMBA_CACHE_DIR=str(tmp_path / "cache"))) == ["40.0"]
