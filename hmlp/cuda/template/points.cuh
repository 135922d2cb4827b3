// What the ops read for one point alone waits in shared memory. Each thread then needs no address of its own for it.

// A tuple that the fewest loads fetch.
template <class T> struct alignas(sizeof(T) > 8 ? 16 : sizeof(T) > 4 ? 8 : 4) Padded {
    T tuple;
};

// The values of a `Panel`'s rows. Threads that read together find theirs side by side.
template <class T, class Of, int BLOCK, int TILE> struct Points {
    static constexpr int COUNT = BLOCK / TILE, ROUNDS = (BLOCK + THREADS - 1) / THREADS;
    using Stage = Padded<T>[BLOCK];

    T held[ROUNDS];

    // `compute` takes the index of a row or a column.
    template <class Compute> DEVICE void fetch(Span span, Compute compute) {
        EACH(round, ROUNDS) {
            u32 slot = (round * THREADS + threadIdx.x) % BLOCK;
            held[round] = compute(Of::index_at(span, slot % COUNT * Of::GROUP + Of::spread(slot / COUNT)));
        }
    }

    DEVICE void stage(Stage& to) const {
        if (BLOCK < THREADS && threadIdx.x >= BLOCK) return;
        EACH(round, ROUNDS) to[round * THREADS + threadIdx.x].tuple = held[round];
    }

    static DEVICE T read(const Stage& from, int thread, int t) {
        Padded<T> found = from[t * COUNT + thread];
        return found.tuple;
    }
};
