// out[i] = the fold over j of the values. Each thread folds its own columns, and a row's threads merge at the end.
// `step_c` takes the accumulator, and has `finish` inside it.

struct Sink {
    struct Shared {
        Total rows[BLOCK_M];
    };
    // A long fold over p needs the registers that a run of several tiles would hold.
    static constexpr int RUN_TILES = DEPTH >= 0 && TILE_N < RUN ? RUN / TILE_N : 1;

    Worker& w;
    i64 part;
    Running running[TILE_M];
    Total totals[TILE_M];  // Only if that type is wider.
    int tiles = 0;         // In the run.

    DEVICE Sink(Worker& w, i64 part) : w(w), part(part) {
        EACH(r, TILE_M) {
            running[r] = ORDERED ? init_c(w.args, w.fault) : identity_c(w.args, w.fault);
            totals[r] = convert<Total>(running[r]);
        }
    }

    DEVICE void take() {
        if (UNROLLS_TWICE && w.columns.extent == BLOCK_N) fold<true>();
        else fold<false>();
        if (WIDENS && (RUN_TILES == 1 || ++tiles == RUN_TILES)) end_run();
    }

    template <bool WHOLE> DEVICE void fold() {
        EACH(c, TILE_N) {
            // Columns past the edge are evaluated and dropped: without branches, loads can start early.
            bool live = WHOLE || w.has_column(c);
            EACH(r, TILE_M) {
                int fault = w.fault;
                Running next = step_c(w.args, fault, running[r], w.v[r][c], w.i(r), w.j<WHOLE>(c), w.row_point(r),
                                      w.column_point(c), w.where);
                if (live) running[r] = next, w.fault = fault;
            }
        }
    }

    DEVICE void end_run() {
        EACH(r, TILE_M) {
            Total run = convert<Total>(running[r]);
            totals[r] = WIDENS ? merge_c(w.args, w.fault, totals[r], run) : run;
            running[r] = identity_c(w.args, w.fault);
        }
        tiles = 0;
    }

    // Merges the totals of the threads that share a row, from left to right, and hands them on.
    DEVICE void close() {
        if (!WIDENS || RUN_TILES > 1) end_run();
        Total* rows = Worker::shared<Shared>().rows;
#pragma unroll 1
        for (int turn = 0; turn < THREADS_N; turn++) {
            if (turn) __syncthreads();
            if (w.b.thread != turn) continue;
            EACH(r, TILE_M) {
                Total total = turn ? merge_c(w.args, w.fault, rows[w.a.offset(r)], totals[r]) : totals[r];
                if (turn + 1 < THREADS_N) rows[w.a.offset(r)] = total;
                else if (w.has_row(r)) deliver(total, w.i(r));
            }
        }
    }

    DEVICE void deliver(Total total, i64 i) {
        if (w.args.split_n > 1) {
            total_of(w.args, part, w.batch.flat * w.args.m + i, 0) = total;
            return;
        }
        if constexpr (!ORDERED) total = merge_c(w.args, w.fault, convert<Total>(init_c(w.args, w.fault)), total);
        output(w.args, w.batch, i, 0, total);
    }
};
