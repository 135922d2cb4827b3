"""Two passes over Numba's IR: one resolves what a function captured, the other retypes its arithmetic."""

from __future__ import annotations

import functools
import inspect
import math
import operator
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import numba
import numpy as np

from hmlp.gate.host import by_position, is_array
from hmlp.ops import code, kinds, standins
from hmlp.ops.limits import MAX_TUPLE
from hmlp.ops.scalar import numbers, operations, runtime
from hmlp.ops.scalar.captures import Capture, Captures, Slot, is_constant, outline
from hmlp.ops.scalar.internals import FunctionPass, TypingError, compiler, ir, ir_utils, register_pass, untyped_passes


class Program:
    """The functions of one op, each compiled once for each set of captured arguments."""

    def __init__(self, captures: Captures) -> None:
        self.captures = captures
        self._seen: dict[int, Capture] = {}
        self._dispatchers: dict[Any, Any] = {}

    def _first(self, capture: Capture) -> Capture:
        """One path for each object, so that a recursion finds the function that it is in."""
        first = self._seen.setdefault(id(capture.value), capture)
        self.captures.aliases.append((first.position, capture.position))
        return first

    def dispatcher(self, function: Capture, bound: dict[str, Capture]) -> Any:
        """The function with every parameter positional. Those in `bound` ignore what is passed."""
        first, bound = self._first(function), {name: self._first(x) for name, x in bound.items()}
        key = first.position, tuple((name, capture.position) for name, capture in bound.items())
        if key not in self._dispatchers:
            original, source = first.value, first.value.__code__
            source = source.replace(co_argcount=source.co_argcount + source.co_kwonlyargcount, co_kwonlyargcount=0)
            copy = FunctionType(source, original.__globals__, None, None, original.__closure__)
            copy.__module__ = __name__  # Numba links a recursive call by a name that must be in `sys.modules`.
            pipeline = type("Pipeline", (_Pipeline,), {"unit": (self, first, bound)})
            self._dispatchers[key] = numba.njit(copy, pipeline_class=pipeline, boundscheck=True)
        return self._dispatchers[key]


class _Editor:
    """Replaces the right-hand side of each assignment, and may put statements before it."""

    def __init__(self, function: Any) -> None:
        self.function = function
        self.definitions = ir_utils.build_definitions(function.blocks)

    def run(self) -> None:
        for label in ir_utils.find_topo_order(self.function.blocks):
            block = self.function.blocks[label]
            statements, self.scope, self.body = block.body, block.scope, []
            for statement in statements:
                self.loc = statement.loc
                self.edit(statement)
                self.body.append(statement)
            block.body = self.body
        self.function._definitions = ir_utils.build_definitions(self.function.blocks)

    def edit(self, statement: Any) -> None:
        raise NotImplementedError

    def definition(self, variable: Any) -> Any:
        found = self.definitions.get(variable.name, ())
        return found[0] if len(found) == 1 else None

    def let(self, value: Any) -> Any:
        variable = self.scope.redefine("$hmlp", self.loc)
        self.body.append(ir.Assign(value, variable, self.loc))
        return variable

    def call(self, function: Any, *args: Any) -> Any:
        return ir.Expr.call(self.let(ir.Global("hmlp", function, self.loc)), list(args), (), self.loc)

    def operate(self, operation: Any, *args: Any) -> Any:
        return self.call(operation, self.let(ir.Expr.build_tuple(list(args), self.loc)))


class _Resolver(_Editor):
    def __init__(self, function: Any, program: Program, source: Capture, bound: dict[str, Capture]) -> None:
        for block in function.blocks.values():
            if isinstance(block.terminator, ir.Raise):  # Python makes the exception, by running the op again.
                block.body = [ir.StaticRaise(ArithmeticError, None, block.terminator.loc)]
        super().__init__(function)
        self.program, self.source, self.bound = program, source, bound
        self.follow = program.captures.follow
        self.known: dict[str, Capture] = {}

    def edit(self, statement: Any) -> None:
        if isinstance(statement, ir.Return):
            self.let(self.operate(runtime.check_stack))  # Also keeps a recursive call from becoming a jump.
        if not isinstance(statement, ir.Assign):
            return
        value = statement.value
        if (capture := self.capture(value)) is not None:
            statement.value = self.materialise(capture)
            if self.definition(statement.target) is not None:
                self.known[statement.target.name] = capture
        elif isinstance(value, ir.Expr) and value.op == "make_function":
            raise TypingError("it passes around a function that it defines")
        elif isinstance(value, ir.Expr) and value.op == "call" and value.func.name in self.known:
            if self.known[value.func.name].value is len:
                value.args = [self.gated(x, 0) for x in value.args]
            statement.value = self.bind(self.known[value.func.name], value)
        elif isinstance(value, ir.Expr) and value.op in ("getitem", "getiter"):
            key: Any = self.definition(value.index) if value.op == "getitem" else None
            value.value = self.gated(value.value, len(key.items) if getattr(key, "op", "") == "build_tuple" else 1)

    def gated(self, variable: Any, axes: int) -> Any:
        """The variable or, if it holds another library's array, that array as NumPy's."""
        capture = self.known.get(variable.name)
        if capture is None or not is_array(capture.value) or isinstance(outline(capture.value), Slot):
            return variable
        return self.variable(self.follow(capture, by_position, axes))

    def capture(self, value: Any) -> Capture | None:
        if isinstance(value, ir.Arg):
            return self.bound.get(value.name)
        if isinstance(value, ir.Var):
            return self.known.get(value.name)
        if isinstance(value, ir.FreeVar):
            return self.follow(self.source, code.lookup, ("cell", value.name))
        if isinstance(value, ir.Global):  # Numba makes some of its own, under names that mean nothing.
            is_named = value.name in code.facts(self.source.value.__code__).globals
            return self.follow(self.source, code.lookup, ("global", value.name)) if is_named else None
        if not isinstance(value, ir.Expr) or value.op not in ("getattr", "getitem"):
            return None
        parent = self.known.get(value.value.name)
        if parent is None or isinstance(outline(parent.value), Slot):
            return None
        if value.op == "getattr":
            return self.follow(parent, getattr, value.attr)
        key = self.definition(value.index)
        return self.follow(parent, operator.getitem, key.value) if isinstance(key, ir.Const) else None

    def materialise(self, capture: Capture) -> Any:
        value, slot = capture.value, outline(capture.value)
        if isinstance(slot, Slot):
            return self.operate(runtime.reader(slot, self.program.captures.offset(capture, slot)))
        if isinstance(value, tuple | list) and len(value) <= MAX_TUPLE:
            members = [self.follow(capture, operator.getitem, at) for at in range(len(value))]
            return ir.Expr.build_tuple([self.let(self.materialise(x)) for x in members], self.loc)
        if value is code.MISSING:
            raise TypingError("it reads a name that is not defined")
        # An object is known only by its attributes. `...` stands for it, which Numba can do nothing with.
        usable = is_constant(value) and numbers.is_known(value)
        return ir.Global("captured", value if usable else ..., self.loc)

    def bind(self, callee: Capture, call: Any) -> Any:
        """A call in which partials, methods and defaults are spelled out."""
        args: list[Any] = list(call.args)
        options: dict[str, Any] = dict(call.kws)
        while type(callee.value) is not FunctionType and not is_constant(callee.value):
            if type(callee.value) is functools.partial:
                args[:0] = self.items(callee, "args", range(len(callee.value.args))).values()
                options = self.items(callee, "keywords", callee.value.keywords) | options
                callee = self.follow(callee, getattr, "func")
            elif type(callee.value) is MethodType:
                args.insert(0, self.follow(callee, getattr, "__self__"))
                callee = self.follow(callee, getattr, "__func__")
            elif type(getattr(callee.value, "__call__", None)) is MethodType:  # noqa: B004
                callee = self.follow(callee, getattr, "__call__")
            else:
                raise TypingError(f"it calls an object of type {type(callee.value).__name__}")
        function = callee.value
        if is_constant(function):
            has_operation = function.nout == 1 if isinstance(function, np.ufunc) else function is math.lcm
            if not has_operation and not numbers.is_known(function):
                raise TypingError(f"it calls {getattr(function, '__name__', function)}")
            target = self.let(ir.Global("captured", function, self.loc))
            keywords = [(name, self.variable(x)) for name, x in options.items()]
            return ir.Expr.call(target, [self.variable(x) for x in args], keywords, self.loc, call.vararg)
        bound = {}
        if call.vararg is None and not function.__code__.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS):
            signature = inspect.signature(function, follow_wrapped=False)
            keys = [key for key in code.captured(function) if key[0] == "default"]
            defaults = {key[1]: self.follow(callee, code.lookup, key) for key in keys}
            given = defaults | signature.bind(*args, **options).arguments
            for name, x in given.items():
                capture = x if isinstance(x, Capture) else self.known.get(x.name)
                if capture is not None and not isinstance(outline(capture.value), Slot):
                    bound[name] = capture
            args = [self.let(ir.Const(None, self.loc)) if n in bound else given[n] for n in signature.parameters]
        elif options or function.__code__.co_kwonlyargcount:
            raise TypingError("it mixes *args with keywords")
        self.let(self.operate(runtime.check_stack))
        target = self.let(ir.Global("helper", self.program.dispatcher(callee, bound), self.loc))
        return ir.Expr.call(target, [self.variable(x) for x in args], (), self.loc, call.vararg)

    def items(self, owner: Capture, attribute: str, keys: Any) -> dict[Any, Capture]:
        return {key: self.follow(self.follow(owner, getattr, attribute), operator.getitem, key) for key in keys}

    def variable(self, x: Any) -> Any:
        return self.let(self.materialise(x)) if isinstance(x, Capture) else x


class _Retyper(_Editor):
    def edit(self, statement: Any) -> None:
        if isinstance(statement, ir.SetItem | ir.StaticSetItem):
            self.strengthen(statement, "index" if isinstance(statement, ir.SetItem) else "index_var", "value")
        elif isinstance(statement, ir.Assign) and isinstance(statement.value, ir.Const):
            if _is_numeric(statement.value.value):
                statement.value = self.operate(numbers.weaken, self.let(statement.value))
            elif type(statement.value.value) is int:  # Past int64, as in a mask.
                statement.value = ir.Global("literal", np.uint64(statement.value.value), self.loc)
        elif isinstance(statement, ir.Assign) and isinstance(statement.value, ir.Global):
            if not numbers.is_known(statement.value.value):  # A ufunc whose calls are replaced below.
                statement.value = ir.Global("captured", ..., self.loc)
        elif isinstance(statement, ir.Assign) and isinstance(statement.value, ir.Expr):
            statement.value = self.expression(statement.value)

    def strong(self, variable: Any) -> Any:
        constant = self.definition(variable)
        if isinstance(constant, ir.Const | ir.Global):
            return self.let(constant)
        return self.let(self.operate(numbers.strengthen, variable))

    def strengthen(self, node: Any, *fields: str) -> None:
        for field in fields:
            if getattr(node, field) is not None:
                setattr(node, field, self.strong(getattr(node, field)))

    def expression(self, e: Any) -> Any:
        if e.op in ("binop", "inplace_binop"):
            return self.function_call(e.fn if e.op == "binop" else e.immutable_fn, [e.lhs, e.rhs])
        if e.op == "unary":
            return self.function_call(e.fn, [e.value])
        if e.op == "call":
            return self.call_expression(e)
        if e.op in ("getitem", "static_getitem"):
            self.strengthen(e, "index" if e.op == "getitem" else "index_var")
        elif e.op in ("build_list", "build_set"):
            e.items = [self.strong(item) for item in e.items]
        elif e.op == "pair_first":
            return self.operate(numbers.yielded, self.let(e), self.definition(e.value).value)
        elif e.op == "getattr" and e.attr in ("shape", "size", "ndim"):
            return self.operate(numbers.weaken, self.let(e))
        elif e.op == "getattr" and e.attr in ("bit_count", "astype"):
            return e.value  # The call finds the operand here.
        elif e.op == "getattr" and e.attr in ("real", "imag", "conjugate"):
            self.strengthen(e, "value")
        return e

    def call_expression(self, e: Any) -> Any:
        callee = self.definition(e.func)
        if isinstance(callee, ir.Expr) and callee.op == "getattr" and callee.attr == "bit_count":
            return self.operate(numbers.weaken, self.let(self.function_call(np.bitwise_count, [e.func])))
        if isinstance(callee, ir.Expr) and callee.op == "getattr" and callee.attr == "astype":
            dtype = self.definition(e.args[0]) if len(e.args) == 1 else None
            if not isinstance(dtype, ir.Global | ir.Const):
                raise TypingError("it calls astype with something other than a fixed dtype")
            return self.operate(operations.for_cast(kinds.of_dtype(dtype.value, "the dtype of a cast")), e.func)
        if isinstance(callee, ir.Global):
            if callee.name in ("helper", "hmlp"):
                return e
            # Numba makes a call of `bool` for each branch, which needs its own boolean.
            if not e.kws and e.vararg is None and (callee.value is not bool or callee.name == "captured"):
                return self.function_call(callee.value, e.args)
        e.args, e.kws = [self.strong(x) for x in e.args], [(name, self.strong(x)) for name, x in e.kws]
        self.strengthen(e, "vararg")
        return e

    def function_call(self, function: Any, args: list[Any]) -> Any:
        if hasattr(function, "argtypes"):  # A ctypes function, which cannot be looked up in the tables below.
            return self.call(function, *map(self.strong, args))
        ufunc = function if isinstance(function, np.ufunc) else operations.OPERATORS.get(function)
        if ufunc is not None and ufunc.nin == len(args) and ufunc.nout == 1:
            return self.operate(operations.for_operator(function, ufunc), *args)
        if function in standins.MATH:
            return self.operate(operations.for_math(function), *args)
        if function in kinds.OF_CLASS and len(args) == 1 and function is not np.float16:
            return self.operate(operations.for_cast(kinds.OF_CLASS[function]), *args)
        if function in (min, max) and len(args) > 1:
            pick = operations.for_extreme(function)
            return functools.reduce(lambda x, y: self.let(self.operate(pick, x, y)), args)
        if function is divmod:
            parts = [self.let(self.function_call(part, args)) for part in (operator.floordiv, operator.mod)]
            return ir.Expr.build_tuple(parts, self.loc)
        if function in operations.INTROSPECTION:
            self.let(self.operate(operations.check_introspection(function), *args))
        passes_on = function is zip or (function is enumerate and len(args) == 1)
        call = self.call(function, *(args if passes_on else map(self.strong, args)))
        weak = function in operations.GIVE_PYTHON_NUMBERS and (function is not round or len(args) == 1)
        return self.operate(numbers.weaken, self.let(call)) if weak else call


def _is_numeric(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_numeric, value))
    return type(value) in (bool, float, complex) or (type(value) is int and kinds.within((value, value), "int"))


def _pass(name: str, editor: Callable[[Any], _Editor]) -> type:
    """A pass of Numba's that runs the editor for the compiler's state."""

    def run_pass(self: Any, state: Any) -> bool:
        editor(state).run()
        state.typingctx.refresh()  # The editor may have defined intrinsics.
        return True

    members = {"_name": name, "__init__": lambda self: FunctionPass.__init__(self), "run_pass": run_pass}
    return register_pass(mutates_CFG=True, analysis_only=False)(type(name, (FunctionPass,), members))


_Resolve = _pass("hmlp_resolve", lambda state: _Resolver(state.func_ir, *state.pipeline.unit))
_Retype = _pass("hmlp_retype", lambda state: _Retyper(state.func_ir))


class _Pipeline(compiler.CompilerBase):
    unit: tuple[Program, Capture, dict[str, Capture]]

    def define_pipelines(self) -> list[Any]:
        passes = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        passes.add_pass_after(_Resolve, untyped_passes.InlineClosureLikes)
        passes.add_pass_after(_Retype, untyped_passes.LiteralUnroll)
        passes.finalize()
        return [passes]
