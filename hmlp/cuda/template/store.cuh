// out[i, j] = value. If there is an input, it has the offsets of a `Scatter`.

struct Sink {
    Worker& w;

    DEVICE Sink(Worker& w, i64) : w(w) {}

    DEVICE void take() {
        // `start` may be the output, and threads past the edge read other threads' elements of it.
        if constexpr (HAS_START) __syncthreads();
        EACH(r, TILE_M) {
            if (!w.has_row(r)) continue;
            i64 i = w.rows.first + w.a.offset(r);
            i64 shift = HAS_INPUT ? input<Tuple<i64>>(w.args, w.batch, i, 0).head : 0;
            EACH(group, TILE_N / OUT_LANES) {
                int c = group * OUT_LANES;
                i64 j = w.columns.first + w.b.offset(c);
                if (!w.has_column(c) || (BANDED && (j - i < w.args.low || j - i > w.args.high))) continue;
                Out out[OUT_LANES];
                EACH(lane, OUT_LANES)
                    out[lane] = convert<Out>(finish(w.args, w.fault, w.v[r][c + lane], i, j + lane, {}, {}, w.where));
                Cursor<Out>(w.args.views + OUT_VIEW, w.batch, i, j + shift).write<OUT_LANES>(out);
            }
        }
    }

    DEVICE void close() {}
};
