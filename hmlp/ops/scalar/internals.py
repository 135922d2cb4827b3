"""The private names of Numba that the scalar route uses. Check them before allowing a new version."""

# ruff: noqa: F401
from numba.core import cgutils, compiler, ir, ir_utils, types, untyped_passes
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.errors import NumbaWarning, TypingError
from numba.core.registry import cpu_target
from numba.core.typeconv import Conversion
from numba.np.arrayobj import populate_array
