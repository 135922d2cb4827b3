// What a kernel needs of CUDA, on one CPU thread.
//
// Each CUDA thread runs alone from one barrier to the next, in an order that is shuffled each time. So a missing
// barrier gives a wrong result. Shared memory starts as NaN.

#include <ucontext.h>

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__
#define __align__(n)
#define __syncthreads() simulator::barrier(false, __LINE__)
#define __syncthreads_or(flag) simulator::barrier(flag, __LINE__)

alignas(16) char memory[232448 + 64];
static struct { unsigned x; } threadIdx, blockIdx;

namespace simulator {
constexpr int MOST_THREADS = 1024, STACK = 1 << 18, ENDED = -1;

static ucontext_t scheduler, threads[MOST_THREADS];
static char stacks[MOST_THREADS][STACK];
static void (*body)();
static int line;              // Of the barrier that the last thread reached.
static bool any, any_before;  // Whether some thread gave true to that barrier, and to the one before.

static int barrier(bool flag, int at) {
    any |= flag, line = at;
    swapcontext(&threads[threadIdx.x], &scheduler);
    return any_before;
}

static bool run_block(int count) {
    static unsigned seed = 1;
    int order[MOST_THREADS];
    for (int t = 0; t < count; t++) {
        getcontext(&threads[order[t] = t]);
        threads[t].uc_stack = {stacks[t], 0, STACK}, threads[t].uc_link = &scheduler;
        makecontext(&threads[t], body, 0);
    }
    for (int first_line = 0; first_line != ENDED; any_before = any, any = false) {
        for (int t = 0; t < count; t++) {
            int other = t + ((seed = seed * 1664525 + 1013904223) >> 8) % (count - t);
            threadIdx.x = order[other], order[other] = order[t], order[t] = threadIdx.x;
            line = ENDED;
            swapcontext(&scheduler, &threads[threadIdx.x]);
            if (t && line != first_line) return false;
            first_line = line;
        }
    }
    return true;
}

static int launch(int blocks, int count, int shared_bytes) {
    for (blockIdx.x = blocks; blockIdx.x--;) {
        __builtin_memset(memory, 255, shared_bytes + 64);
        if (!run_block(count)) return 2;
    }
    return 0;
}
}

#define LAUNCHER(name) \
    extern "C" int launch_##name(int blocks, int threads, int shared_bytes, const char* argument, int size) { \
        static Args args; \
        if (size != sizeof(Args)) return 1; \
        __builtin_memcpy(&args, argument, size); \
        simulator::body = [] { name(args); }; \
        return simulator::launch(blocks, threads, shared_bytes); \
    }

template <class T> T atomicAdd(T* at, T more) { return T((*at += more) - more); }
inline void atomicMin(int* at, int x) { *at = x < *at ? x : *at; }
inline int min(int x, int y) { return x < y ? x : y; }
#define __ffs __builtin_ffs
#define __popc __builtin_popcount
#define __popcll __builtin_popcountll
#define isnan __builtin_isnan
#define isinf __builtin_isinf
#define isfinite __builtin_isfinite
#define signbit __builtin_signbit

// The C library has the double version of each under its plain name, and the float version with an f.
#define MATH(name, parameters, arguments) \
    namespace libm { extern "C" float name##f parameters(float); extern "C" double name parameters(double); } \
    static inline float name parameters(float) { return libm::name##f arguments; } \
    static inline double name parameters(double) { return libm::name arguments; }
#define ONE(T) (T x)
#define TWO(T) (T x, T y)
#define THREE(T) (T x, T y, T z)
#define UNARY(name) MATH(name, ONE, (x))
#define BINARY(name) MATH(name, TWO, (x, y))

UNARY(fabs) UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(rint) UNARY(sqrt) UNARY(cbrt) UNARY(exp) UNARY(exp2)
UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log10) UNARY(log1p) UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos)
UNARY(atan) UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh) UNARY(erf) UNARY(erfc)
UNARY(tgamma) UNARY(lgamma) BINARY(pow) BINARY(atan2) BINARY(hypot) BINARY(copysign) BINARY(fmin) BINARY(fmax)
BINARY(fmod) MATH(fma, THREE, (x, y, z))
