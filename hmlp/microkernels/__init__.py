"""Expression graphs become SIMD machine code. Private."""
