"""Turns LLVM IR into machine code in this process, or into assembly for any target."""

from __future__ import annotations

import os
from functools import cache

import llvmlite.binding as llvm
from numba.core.compiler_lock import global_compiler_lock

from hmlp.microkernels.cpu import Target
from hmlp.microkernels.ir import Function

if hasattr(os, "register_at_fork"):
    # A child forked during another thread's compile would inherit LLVM half-way through a change.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


@cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _optimized(
    text: str, target: Target, context: llvm.ContextRef
) -> tuple[llvm.ModuleRef, llvm.TargetMachine]:
    _initialize()
    machine = llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, jit=True, codemodel="small", reloc="pic"
    )
    module = llvm.parse_assembly(text, context)
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    # The code is already vectorised and unrolled as it should be.
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.loop_interleaving = False
    tuning.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return module, machine


def assembly(function: Function, target: Target) -> str:
    with global_compiler_lock:
        module, machine = _optimized(function.text(), target, llvm.create_context())
        return machine.emit_assembly(module)


class Compiled:
    """Machine code at `address`, which stays valid for as long as this object lives."""

    def __init__(self, function: Function, target: Target) -> None:
        with global_compiler_lock:
            # An engine owns its machine, and a context never frees its constants: share neither.
            module, machine = _optimized(function.text(), target, llvm.create_context())
            # This memory manager keeps code and constants together, which the small code model needs.
            self._engine = llvm.create_mcjit_compiler(module, machine, use_lmm=True)
            self._engine.finalize_object()
            self.address: int = self._engine.get_function_address(function.name)
