"""The compiled step and the routines of each weight format, from the cache if they are there.

Numba's cache notices changes to one file only, so its folder is named after all the kernels' sources and the target.
"""

import ctypes
import gc
import hashlib
import os
import pickle
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from typing import IO, Any, cast

import numba
from llvmlite import ir
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from bypath.backends.cpu.kernels import rows, tiles
from bypath.backends.cpu.kernels.isa import ISA, TARGET
from bypath.backends.cpu.kernels.matmul import routine_type
from bypath.backends.cpu.kernels.memory import OPTIONS
from bypath.backends.cpu.kernels.structs import Step
from bypath.backends.cpu.kernels.weights import PairFormat, SpanFormat, WeightFormat
from bypath.cache import code_digest, derived_folder, entry_path, make_room
from bypath.errors import log
from bypath.files import atomic_file, digest_of, make_writable

EMITTERS: dict[str, Callable[..., Any]] = {
    "multiply": tiles.emit_multiply,
    "read_row": tiles.emit_read_row,
    "row_dot": rows.emit_row_dot,
    "add_row": rows.emit_add_row,
    "lay_out": lambda builder, weights, *arguments: weights.emit_lay_out(builder, *arguments),
}
KERNEL_CODE = (*(f"backends/cpu/{each}.py" for each in ("kernels/*", "formats/*", "ggml/*", "sizes")), "spec.py")
DAMAGE = (OSError, EOFError, pickle.UnpicklingError)  # a damaged cache, or a full disk
MOST_KERNEL_BYTES = 10**8  # of those of all versions and CPUs together

Task = tuple[Callable[[Any], Any], Any]  # one of the three functions below, and its argument
_loaded: set[object] = set()


def native_function(function: Callable[..., None]) -> Callable[..., None]:
    """Compile a function for Python to call, without the GIL. All its arguments are integers or addresses."""
    with global_compiler_lock:
        return _load(_compile_function, function)


def job_address(job: Callable[..., None]) -> int:
    """Compile a job, such as one of jobs.py, for the step to call."""
    with global_compiler_lock:
        return _load(_compile_job, job).address


def format_routines(weights: WeightFormat) -> dict[str, int]:
    """The addresses of a format's routines, by their fields in structs.Format."""
    with global_compiler_lock:
        library = _load_routines(weights)
        return {name: library.get_pointer_to_function(f"bypath_{weights.name}_{name}") for name in _routines(weights)}


@cache
def callable_routine(weights: WeightFormat, name: str) -> Callable[..., None]:
    """One of those that take only integers and addresses, for Python to call."""
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(routine_type(name).args))(format_routines(weights)[name])


def missing_tasks(functions: Collection[Any], jobs: Collection[Any], formats: Collection[WeightFormat]) -> list[Task]:
    """What the cache lacks and this process has not loaded."""
    tasks: list[Task] = [(native_function, each) for each in functions if not _function_folder(each).exists()]
    tasks += [(job_address, each) for each in jobs if not _function_folder(each).exists()]
    tasks += [(format_routines, each) for each in formats if not _routines_path(each).exists()]
    return [task for task in tasks if task[1] not in _loaded]


def compiles_elsewhere() -> bool:
    """A process that has compiled is quicker than a new one. A program that embeds Python is its own executable."""
    return not _loaded and Path(sys.executable or "").name.startswith("python") and make_writable(_folder())


@contextmanager
def compiling(tasks: list[Task], processes: int) -> Iterator[Callable[[], None]]:
    """Other processes fill the cache, and the compiler's memory goes with them. Yield a function that waits for them.

    Whatever they fail to leave there is compiled later, here.
    """
    children: list[Popen[bytes]] = []

    def wait() -> None:
        for child in children:
            child.wait()

    with ExitStack() as stack:
        if tasks and not _loaded and make_writable(_folder()):
            log.info(f"Compiling the engine for {ISA.name}. This takes some seconds, once.")
            make_room("kernels", 0, MOST_KERNEL_BYTES)
        for number in range(processes):
            command = [sys.executable, "-P", "-c", f"from {__name__} import compile_listed; compile_listed()"]
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
            with suppress(OSError):
                child = Popen(command, 0, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, env=environment)
                children.append(stack.enter_context(child))
                stack.callback(child.kill)
                pickle.dump(tasks[number::processes], cast(IO[bytes], child.stdin))
        yield wait
        wait()


def compile_listed() -> None:
    """One of the processes of `compiling`."""
    gc.freeze()
    gc.set_threshold(100_000)  # Numba makes many objects and little garbage, so collecting took a sixth of its time
    for compile_, item in pickle.load(sys.stdin.buffer):
        compile_(item)


def kernels_key() -> list[object]:
    """All that the compiled code depends on."""
    return [code_digest(*KERNEL_CODE), TARGET, numba.__version__]


def _folder() -> Path:
    return entry_path("kernels", kernels_key(), f".{ISA.name}")


@cache
def _load(compile_: Callable[[Any, bool], Any], function: Callable[..., None]) -> Any:
    """Numba runs whatever it finds in its cache, so each function has a folder there that is checked first."""
    fresh = []
    _loaded.add(function)

    def through_cache(folder: Path) -> None:
        # The setting is global, and read only here; other users of Numba in this process get theirs back.
        theirs, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
        try:
            fresh.append(compile_(function, True))
        finally:
            numba.config.CACHE_DIR = theirs

    with suppress(*DAMAGE):
        if make_writable(_folder()):
            folder = derived_folder(_function_folder(function), through_cache)
            if not fresh:
                through_cache(folder)
    return fresh[0] if fresh else compile_(function, False)


def _function_folder(function: Callable[..., None]) -> Path:
    """Numba compiles again if the source has moved or has a new time, and must not do so into a checked folder."""
    source = Path(function.__code__.co_filename)
    return _folder() / f"{function.__name__}-{digest_of([str(source), source.stat().st_mtime_ns])[:16]}"


def _compile_function(function: Any, cached: bool) -> Any:
    signature = numba.void(*[numba.int64] * function.__code__.co_argcount)
    return numba.njit(nogil=True, cache=cached, **OPTIONS)(function).compile(signature)


def _compile_job(job: Any, cached: bool) -> Any:
    signature = numba.void(Step, numba.int64, numba.int64, numba.int64)
    return numba.cfunc(signature, cache=cached, **OPTIONS | {"no_cfunc_wrapper": False})(job)


def _routines_path(weights: WeightFormat) -> Path:
    return _folder() / f"{weights.name}.routines"


def _routines(weights: WeightFormat) -> list[str]:
    if isinstance(weights, PairFormat):
        return ["multiply"]
    own = ["lay_out"] if isinstance(weights, SpanFormat) else ["row_dot", "add_row"] if weights.row_block_bytes else []
    return ["multiply", "read_row", *own]


@cache
def _load_routines(weights: WeightFormat) -> Any:
    """A library of Numba's own code generator, so that its target is the step's."""
    _loaded.add(weights)
    codegen, path = cpu_target.target_context.codegen(), _routines_path(weights)
    with suppress(*DAMAGE):
        checksum, _, stored = path.read_bytes().partition(b" ")
        if hashlib.sha256(stored).hexdigest().encode() == checksum:
            return codegen.unserialize_library(pickle.loads(stored))

    library = codegen.create_library(f"bypath_{weights.name}")
    library.enable_object_caching()
    module = library.create_ir_module(weights.name)
    for name in _routines(weights):
        function = ir.Function(module, routine_type(name), f"bypath_{weights.name}_{name}")
        if ISA.features:  # llvmlite's own `add` takes no attribute that has a value
            set.add(function.attributes, f'"target-features"="{ISA.features}"')
        builder = ir.IRBuilder(function.append_basic_block())
        result = EMITTERS[name](builder, weights, *function.args)
        builder.ret_void() if result is None else builder.ret(result)
    library.add_ir_module(module)
    library.finalize()
    if make_writable(path.parent):
        stored = pickle.dumps(library.serialize_using_object_code())
        with suppress(OSError), atomic_file(path) as temp_path:
            temp_path.write_bytes(hashlib.sha256(stored).hexdigest().encode() + b" " + stored)
    return library
