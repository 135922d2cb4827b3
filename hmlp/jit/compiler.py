"""Turns LLVM IR into machine code in this process, or into assembly for any target."""

from __future__ import annotations

import weakref
from functools import cache

import llvmlite.binding as llvm

from hmlp.jit.cpu import Target
from hmlp.jit.internals import compiling, dispose_passes
from hmlp.jit.ir import Function

# The engine that holds each `Compiled`'s code. The next compile frees those whose owner has gone: a finaliser could
# run at any moment, and would swallow a Ctrl-C.
_engines: dict[weakref.ref[Compiled], llvm.ExecutionEngine] = {}


@cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _machine(target: Target, is_near: bool) -> llvm.TargetMachine:
    """Near code reaches its constants in one instruction rather than two, and can reach nothing else."""
    _initialize()
    model = {"codemodel": "small", "reloc": "pic"} if is_near else {}
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, jit=True, **model
    )


def _optimized(function: Function, target: Target, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    text = function.text(target.can_round, target.can_widen_half)
    module = llvm.parse_assembly(text, llvm.create_context())  # A context never frees its constants.
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # The code is already vectorised and unrolled as it should be.
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.loop_interleaving = False
    tuning.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, tuning)
    manager = passes.getModulePassManager()
    manager.run(module, passes)
    dispose_passes(manager)
    return module


def _outside_symbols(elf: bytes, function: Function) -> set[str]:
    """What an object file needs from elsewhere: LLVM may turn an instruction into a library call."""
    file = llvm.ObjectFileRef.from_data(elf)
    names = next(section.data() for section in file.sections() if section.name() == b".strtab").decode()
    return {name for name in names.split("\0") if name.isidentifier()} - {function.name}


def _suits_near_code(target: Target) -> bool:
    return target.triple.startswith("x86_64") and "linux" in target.triple


@compiling()
def assembly(function: Function, target: Target) -> str:
    machine = _machine(target, _suits_near_code(target))
    return machine.emit_assembly(_optimized(function, target, machine))


def _load(function: Function, target: Target) -> llvm.ExecutionEngine:
    is_near = _suits_near_code(target)
    machine = _machine(target, is_near)
    code = machine.emit_object(_optimized(function, target, machine))
    needed = _outside_symbols(code, function) if code.startswith(b"\x7fELF") else set()
    if needed and is_near:
        machine = _machine(target, False)
        code = machine.emit_object(_optimized(function, target, machine))
    # An engine owns its machine. llvmlite's memory manager keeps code and constants near each other.
    empty = llvm.parse_assembly("", llvm.create_context())
    engine = llvm.create_mcjit_compiler(empty, machine, use_lmm=is_near or None)
    # LLVM would abort. It sees the process's symbols once an engine exists.
    if missing := [name for name in needed if not llvm.address_of_symbol(name)]:
        raise RuntimeError(f"the generated code needs {missing}, which this process does not have")
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


class Compiled:
    """Machine code at `address`, which stays valid for as long as this object lives."""

    @compiling()
    def __init__(self, function: Function, target: Target) -> None:
        for owner in [owner for owner in _engines if owner() is None]:
            _engines.pop(owner).close()
        engine = _engines[weakref.ref(self)] = _load(function, target)
        self.address = engine.get_function_address(function.name)
