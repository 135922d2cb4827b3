// Each row's least values, ordered by (value, j) with NaN last. A second value says whether the pair exists, and an
// input has the j that each row leaves out.
//
// Each row has a heap in global memory, which one thread tends. A value that beats the heap's worst first waits in the
// row's box in shared memory. When any box is full, all the rows' threads empty theirs together.

using Key = Member<0, Value>;

struct alignas(16) Entry {
    Key key;
    i64 index;
};

constexpr i64 VACANT = 0x7fffffffffffffff;  // The index of a heap's first entries, whose values are NaN.

// A value that is a square root comes as its square, so that only the few hits pay for the root.
DEVICE Key value_of(Key key) { return TAKES_ROOT ? sqrt(key) : key; }

DEVICE bool is_worse(Entry entry, Entry other) {
    Key x = value_of(entry.key), y = value_of(other.key);
    if (x != x) return y == y || entry.index > other.index;
    return x > y || (x == y && entry.index > other.index);
}

// The worst entry is at the root.
struct Heap {
    Entry* entries;
    i64 count;

    DEVICE Heap(const Args& args, i64 part, i64 i)
        : entries((Entry*)args.totals + (part * args.m + i) * args.extent), count(args.extent) {}

    DEVICE void replace_root(Entry entry) {
        i64 place = 0;
        for (i64 child = 1; child < count; place = child, child = 2 * child + 1) {
            Entry left = entries[child], right = entries[lesser(child + 1, count - 1)];
            if (is_worse(right, left)) left = right, child++;
            if (!is_worse(left, entry)) break;
            entries[place] = left;
        }
        entries[place] = entry;
    }

    DEVICE void offer(Entry entry) {
        if (is_worse(entries[0], entry)) replace_root(entry);
    }
};

template <class T> DEVICE bool exists(T value) {
    if constexpr (T::size > 1) return get<1>(value);
    return true;
}

struct Sink {
    static_assert(TILE_N <= 32, "a row's hits are the bits of one word");
    struct Shared {
        Entry boxes[BOX][BLOCK_M];
        Key limits[BLOCK_M];  // Each heap's worst key, or NaN if its value is.
        int counts[BLOCK_M];  // How many have tried to enter each box.
    };

    Worker& w;
    i64 part;
    Shared& shared = Worker::shared<Shared>();

    DEVICE Sink(Worker& w, i64 part) : w(w), part(part) {
        Key nan = bitcast<f32>(0x7fc00000u);
        for (int row = threadIdx.x; row < BLOCK_M; row += THREADS) {
            shared.limits[row] = nan, shared.counts[row] = 0;
            if (row >= w.rows.extent) continue;
            Heap heap(w.args, part, w.rows.first + row);
            for (i64 n = 0; n < heap.count; n++) heap.entries[n] = {nan, VACANT};
        }
        __syncthreads();
    }

    DEVICE void take() {
        Key keys[TILE_M][TILE_N];
        u32 hits[TILE_M], columns = 0;
        EACH(c, TILE_N) columns |= u32(w.has_column(c)) << c;
        EACH(r, TILE_M) {
            Key limit = shared.limits[w.a.offset(r)];
            hits[r] = 0;
            EACH(c, TILE_N) {
                Value x = w.value(r, c);
                keys[r][c] = x.head;
                // A tie loses, since the heap has only earlier columns. A NaN is left for the heap to judge.
                if (exists(x) && !(x.head >= limit)) hits[r] |= 1u << c;
            }
            hits[r] &= w.has_row(r) ? columns : 0;
        }
#pragma unroll 1
        while (__syncthreads_or(post(keys, hits))) {
            empty_boxes();
            __syncthreads();
        }
    }

    // Moves the hits into the boxes. Returns whether any are left over.
    DEVICE bool post(const Key (&keys)[TILE_M][TILE_N], u32 (&hits)[TILE_M]) {
        bool is_full = false;
        EACH(r, TILE_M) {
            int row = w.a.offset(r);
#pragma unroll 1
            for (; hits[r]; hits[r] &= hits[r] - 1) {
                int c = __ffs(hits[r]) - 1;
                Key key = keys[r][0];  // Registers cannot be indexed at run time.
                EACH(other, TILE_N) if (other == c) key = keys[r][other];
                if (value_of(key) > value_of(shared.limits[row])) continue;
                int at = atomicAdd(&shared.counts[row], 1);
                if (at >= BOX) break;
                shared.boxes[at][row] = {key, w.columns.first + w.b.offset(c)};
            }
            is_full |= hits[r] != 0;
        }
        return is_full;
    }

    DEVICE void empty_boxes() {
#pragma unroll 1
        for (int row = threadIdx.x; row < w.rows.extent; row += THREADS) {
            Heap heap(w.args, part, w.rows.first + row);
            i64 skipped = HAS_INPUT ? input<Tuple<i64>>(w.args, w.batch, w.rows.first + row, 0).head : -1;
#pragma unroll 1
            for (int at = 0; at < lesser(shared.counts[row], BOX); at++)
                if (shared.boxes[at][row].index != skipped) heap.offer(shared.boxes[at][row]);
            Key worst = heap.entries[0].key;
            shared.limits[row] = TAKES_ROOT && worst < 0 ? value_of(worst) : worst, shared.counts[row] = 0;
        }
    }

    DEVICE void close() { empty_boxes(); }
};

// A thread for each row merges the parts' heaps, and sorts the result. What stayed vacant becomes (inf, -1).
KERNEL conclude(const Args args) {
    i64 i = i64(blockIdx.x) * THREADS + threadIdx.x;
    if (i >= args.m) return;
    Heap heap(args, 0, i);
    for (i64 part = 1; part < args.split_n; part++)
        for (i64 n = 0; n < args.extent; n++) heap.offer(Heap(args, part, i).entries[n]);
    while (heap.count--) {
        Entry worst = heap.entries[0];
        heap.replace_root(heap.entries[heap.count]);
        if (worst.index == VACANT) worst = {bitcast<f32>(0x7f800000u), -1};
        output(args, Batch(args, 0), i, heap.count, Tuple<Key, i64>{value_of(worst.key), {worst.index}});
    }
}
