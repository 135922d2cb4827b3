// out[block, first value] += the second value, or else 1. Bin 0 is for what does not count, and is left alone.
//
// If the bins fit in shared memory, a block of threads fills its own there first.

template <class T> DEVICE auto amount_of(T value) {
    if constexpr (T::size > 1) return get<1>(value);
    else return 1u;
}

using Amount = decltype(amount_of(Value()));

struct Sink {
    struct Shared {
        Amount bins[SHARED_BINS + 1];
    };

    Worker& w;
    Amount* bins = Worker::shared<Shared>().bins;

    DEVICE Sink(Worker& w, i64) : w(w) {
        if constexpr (SHARED_BINS) {
            for (int bin = threadIdx.x; bin < w.args.extent; bin += THREADS) bins[bin] = 0;
            __syncthreads();
        }
    }

    DEVICE char* place(i64 bin) const { return w.batch.address(w.args.views[OUT_VIEW], w.where.block, bin); }
    DEVICE void add_to_out(i64 bin, u32 count) { atomicAdd((u64*)place(bin), u64(count)); }
    DEVICE void add_to_out(i64 bin, f64 weight) { atomicAdd((f64*)place(bin), weight); }

    DEVICE void add_to_own(int bin, f64 weight) { atomicAdd((f64*)bins + bin, weight); }
    DEVICE void add_to_own(int bin, u32 one) {
        if (atomicAdd((u32*)bins + bin, one) == ~0u) atomicAdd((u64*)place(bin), 1ull << 32);  // It has wrapped.
    }

    DEVICE void take() {
        EACH(r, TILE_M) EACH(c, TILE_N) {
            Value x = w.value(r, c);
            if (!x.head || !w.has_row(r) || !w.has_column(c)) continue;
            if constexpr (SHARED_BINS) add_to_own(x.head, amount_of(x));
            else add_to_out(x.head, amount_of(x));
        }
    }

    DEVICE void close() {
        if constexpr (SHARED_BINS) {
            __syncthreads();
            for (int bin = threadIdx.x; bin < w.args.extent; bin += THREADS)
                if (bins[bin] != 0) add_to_out(bin, bins[bin]);
        }
    }
};
