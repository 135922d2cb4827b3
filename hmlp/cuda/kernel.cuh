// The kernel template. It follows scalars.cuh and operands.cuh.
//
// A block of threads owns BLOCK_M rows and walks a span of columns, BLOCK_N at a time; each thread keeps
// TILE_M x TILE_N accumulators in registers. The depth goes by in steps of STEP: while one step is folded
// out of shared memory, the next is on its way from global memory.
//
// Rows and columns past the edge repeat real ones, so they read nothing stray and raise no fault of
// their own. The depth is never padded: a semiring has no zero to pad with.

extern __shared__ __align__(16) char memory[];

// A warp of 4 x 8 threads reads the fewest distinct words from shared memory.
constexpr int WARP_N = THREADS_N >= 8 && THREADS_M >= 4 ? 8 : THREADS_N;
constexpr int WARP_M = WARP_N < THREADS_N ? 4 : THREADS_M;

// One thread's share of the work.
struct Worker {
    using PanelA = Panel<SideA, BLOCK_M, TILE_M>;
    using PanelB = Panel<SideB, BLOCK_N, TILE_N>;

    const Args& args;
    const Batch& batch;
    PanelA a;
    PanelB b;
    i64 i0, j0;             // The corner of the block.
    int buffer = 0;         // The current stage's offset in shared memory.
    bool hazardous = true;  // Whether what it holds rules out the shortcut.
    int fault = NO_FAULT;
    State v[TILE_M][TILE_N];

    DEVICE Worker(const Args& args, const Batch& batch, u32 warp, u32 lane)
        : args(args), batch(batch),
          a(args, batch, memory, warp / (THREADS_N / WARP_N) * WARP_M + lane / WARP_N),
          b(args, batch, memory + PanelA::BYTES, warp % (THREADS_N / WARP_N) * WARP_N + lane % WARP_N) {}

    // Starts to read a step that need not be whole, nor follow the last one.
    DEVICE void fetch_edge(i64 column, i64 from, int steps, bool with_a = true) {
        if constexpr (STAGES) {
            if (with_a) a.seek(i0, from, steps), a.fetch();
            b.seek(column, from, steps), b.fetch();
        }
    }

    DEVICE void stage(i64 column, i64 from, int steps, bool with_a = true) {
        if constexpr (STAGES) {
            if constexpr (STAGES == 1) __syncthreads();
            else buffer ^= PanelA::BYTES + PanelB::BYTES;
            bool found = with_a && a.stage(buffer, i0, from, steps, fault);
            found |= b.stage(buffer, column, from, steps, fault);
            if constexpr (SHORTCUT) hazardous = __syncthreads_or(found);
            else __syncthreads();
        }
    }

    template <bool CHEAP, int UNROLL> DEVICE void fold_with(i64 from, int steps) {
#pragma unroll UNROLL
        for (int p = 0; p < steps; p++) {
            SideA::Element x[TILE_M];
            SideB::Element y[TILE_N];
            a.fragment(x, buffer, i0, from, p, fault);
            b.fragment(y, buffer, j0, from, p, fault);
            EACH(r, TILE_M) EACH(c, TILE_N) {
                if constexpr (CHEAP) v[r][c] = shortcut(args, fault, v[r][c], x[r], y[c], from + p);
                else v[r][c] = step(args, fault, v[r][c], x[r], y[c], from + p);
            }
        }
    }

    template <int UNROLL> DEVICE void fold_step(i64 from, int steps) {
        if (SHORTCUT && !hazardous) fold_with<true, UNROLL>(from, steps);
        else fold_with<false, SHORTCUT ? 1 : UNROLL>(from, steps);
    }

    // Folds the depths [begin, end), whose first step is staged. With `again`, stages the next columns' too.
    DEVICE void fold(i64 begin, i64 end, i64 first_j0, bool again) {
        i64 p = begin;
        a.seek(i0, p + STEP, STEP);
        b.seek(j0, p + STEP, STEP);
#pragma unroll 1
        for (; p + 2 * STEP <= end; p += STEP) {  // The interior: this step and the next are whole.
            if constexpr (STAGES) a.fetch(), b.fetch();
            fold_step<UNROLL>(p, STEP);
            stage(j0, p + STEP, STEP);
        }
#pragma unroll 1
        for (; p < end; p += STEP) {  // The edge.
            bool last = p + STEP >= end;
            i64 column = last ? j0 + BLOCK_N : j0, from = last ? begin : p + STEP;
            int steps = lesser<i64>(end - from, STEP);
            // Where the depth is one step, a stays in shared memory once every stage has it.
            bool with_a = SHORTCUT || end - begin > STEP || j0 == first_j0;
            if (again || !last) fetch_edge(column, from, steps, with_a);
            fold_step<DEPTH ? DEPTH : 1>(p, lesser<i64>(end - p, STEP));
            if (again || !last) stage(column, from, steps, with_a);
        }
    }

    DEVICE State initial(int r, int c) {
        if constexpr (!HAS_START) return init_v(args, fault);
        Start start;
        Cursor<Start>(args.views + START_VIEW, batch, a.index(i0, r), b.index(j0, c)).read<1>(&start);
        return convert<State>(start);
    }

    DEVICE State& partial(i64 part, int r, int c) {
        i64 row = (part * args.batches + batch.flat) * args.m + a.index(i0, r);
        return ((State*)args.partials)[row * args.n + b.index(j0, c)];
    }

    DEVICE bool exists(int r, int c) { return a.offset(r) < a.extent(i0) && b.offset(c) < b.extent(j0); }

#if !REDUCES
    DEVICE void store() {
        // `start` may be the output, and threads past the edge read other threads' elements of it.
        if constexpr (HAS_START) __syncthreads();
        EACH(r, TILE_M) EACH(group, TILE_N / OUT_LANES) {
            int c = group * OUT_LANES;
            if (!exists(r, c)) continue;
            i64 i = i0 + a.offset(r), j = j0 + b.offset(c);
            Out out[OUT_LANES];
            EACH(lane, OUT_LANES)
                out[lane] = convert<Out>(finish(args, fault, v[r][c + lane], i, j + lane, batch.flat));
            Cursor<Out>(args.views + OUT_VIEW, batch, i, j).write<OUT_LANES>(out);
        }
    }
#else
    Total totals[TILE_M];

    // Where `Total` is wider than `Running`, a sum is only ever TILE_N terms long before it is widened.
    DEVICE void reduce() {
        Running running[TILE_M];
        EACH(r, TILE_M) running[r] = WIDENS ? identity_c(args, fault) : convert<Running>(totals[r]);
        EACH(c, TILE_N) {
            // Columns past the edge are evaluated and dropped: without branches, loads can start early.
            bool live = b.offset(c) < b.extent(j0);
            i64 j = b.index(j0, c);
            EACH(r, TILE_M) {
                auto x = finish(args, fault, v[r][c], a.index(i0, r), j, batch.flat);
                int next_fault = fault;
                Running next = step_c(args, next_fault, running[r], x, j);
                if (live) running[r] = next, fault = next_fault;
            }
        }
        EACH(r, TILE_M) {
            Total part = convert<Total>(running[r]);
            totals[r] = WIDENS ? merge_c(args, fault, totals[r], part) : part;
        }
    }

    // Merges the totals of the threads that share a row, from left to right, and hands them on.
    DEVICE void gather(i64 part) {
        Total* rows = (Total*)memory;
#pragma unroll 1
        for (int turn = 0; turn < THREADS_N; turn++) {
            if constexpr (THREADS_N > 1) __syncthreads();
            if (b.thread != turn) continue;
            EACH(r, TILE_M) {
                Total total = turn ? merge_c(args, fault, rows[a.offset(r)], totals[r]) : totals[r];
                if (turn + 1 < THREADS_N) rows[a.offset(r)] = total;
                else if (a.offset(r) < a.extent(i0)) deliver(total, part, i0 + a.offset(r));
            }
        }
    }

    DEVICE void deliver(Total total, i64 part, i64 i) {
        if (args.split_n > 1) {
            ((Total*)args.totals)[(part * args.batches + batch.flat) * args.m + i] = total;
            return;
        }
        if constexpr (!ORDERED) total = merge_c(args, fault, convert<Total>(init_c(args, fault)), total);
        Out out = convert<Out>(total);
        Cursor<Out>(args.views + OUT_VIEW, batch, i, 0).write<1>(&out);
    }
#endif
};

// With the depth split, a PARTIAL pass folds each part and a MERGE pass takes the place of the fold.
enum Pass { WHOLE, PARTIAL, MERGE };

template <Pass PASS> DEVICE void work(const Args& args) {
    u32 block = blockIdx.x;
    auto next = [&](u32 count) {
        u32 digit = block % count;
        block /= count;
        return digit;
    };
    i64 part_n = next(args.split_n);
    i64 i0 = i64(next((args.m + BLOCK_M - 1) / BLOCK_M)) * BLOCK_M;
    i64 part_k = PASS == PARTIAL ? next(args.split_k) : 0;
    Batch batch(args, block);
    Worker w(args, batch, threadIdx.x % THREADS / (WARP_M * WARP_N), threadIdx.x % (WARP_M * WARP_N));
    w.i0 = i0;
    w.j0 = part_n * args.span;
    i64 stop = lesser(w.j0 + args.span, args.n);
    i64 begin = part_k * args.depth, end = DEPTH ? DEPTH : lesser(begin + args.depth, args.k);

    if (PASS != MERGE && begin < end && w.j0 < stop) {
        w.fetch_edge(w.j0, begin, lesser<i64>(end - begin, STEP));
        w.stage(w.j0, begin, lesser<i64>(end - begin, STEP));
    }
#if REDUCES
    EACH(r, TILE_M) w.totals[r] = convert<Total>(ORDERED ? init_c(args, w.fault) : identity_c(args, w.fault));
#endif
    for (; w.j0 < stop; w.j0 += BLOCK_N) {
        constexpr bool FROM_IDENTITY = PASS == PARTIAL || (PASS == WHOLE && LATE_START);
        EACH(r, TILE_M) EACH(c, TILE_N)
            w.v[r][c] = FROM_IDENTITY ? identity_v(args, w.fault) : w.initial(r, c);
        if constexpr (PASS == MERGE) {
#pragma unroll(TILE_M * TILE_N > 4 ? 1 : 8)
            for (i64 part = 0; part < args.split_k; part++)
                EACH(r, TILE_M) EACH(c, TILE_N)
                    w.v[r][c] = merge_v(args, w.fault, w.v[r][c], w.partial(part, r, c));
        } else {
            w.fold(begin, end, part_n * args.span, REDUCES && w.j0 + BLOCK_N < stop);
        }
        if constexpr (PASS == PARTIAL) {
            EACH(r, TILE_M) EACH(c, TILE_N) if (w.exists(r, c)) w.partial(part_k, r, c) = w.v[r][c];
        } else {
            if constexpr (FROM_IDENTITY)
                EACH(r, TILE_M) EACH(c, TILE_N)
                    w.v[r][c] = merge_v(args, w.fault, w.initial(r, c), w.v[r][c]);
#if REDUCES
            w.reduce();
#else
            w.store();
#endif
        }
        if constexpr (!REDUCES) break;  // Its span is one block.
    }
#if REDUCES
    if constexpr (PASS != PARTIAL) w.gather(part_n);
#endif
    if (w.fault != NO_FAULT) atomicMin(args.fault, w.fault);
}

#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)

KERNEL product(const Args args) { work<SPLITS_K ? MERGE : WHOLE>(args); }

#if SPLITS_K
KERNEL partial(const Args args) { work<PARTIAL>(args); }
#endif

#if REDUCES
// Merges the totals of the parts along n, with a thread for each row.
KERNEL conclude(const Args args) {
    i64 rows = args.batches * args.m, row = i64(blockIdx.x) * THREADS + threadIdx.x;
    if (row >= rows) return;
    int fault = NO_FAULT;
    Total total = convert<Total>(init_c(args, fault));
    for (i64 part = 0; part < args.split_n; part++)
        total = merge_c(args, fault, total, ((Total*)args.totals)[part * rows + row]);
    Out out = convert<Out>(total);
    Cursor<Out>(args.views + OUT_VIEW, Batch(args, row / args.m), row % args.m, 0).write<1>(&out);
    if (fault != NO_FAULT) atomicMin(args.fault, fault);
}
#endif
