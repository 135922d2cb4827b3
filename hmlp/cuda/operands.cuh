// The kernel's arguments, and how operands reach the registers. source.py fills in the marked places.

// @constants

constexpr int THREADS_M = BLOCK_M / TILE_M, THREADS_N = BLOCK_N / TILE_N, THREADS = THREADS_M * THREADS_N;

// An array of shape (batch axes..., rows, columns). Strides are in bytes.
struct View {
    char* base;
    i64 batch_strides[AXES + 1], row_stride, column_stride;
};

// Every field is 8 bytes wide; launch.py fills them in this order.
struct Args {
    i64 m, n, k, batches;
    i64 split_k, depth;  // The number of parts along k, and the length of each.
    i64 split_n, span;   // The same along n.
    void *partials, *totals;  // What the parts along k, and along n, leave for the pass that merges them.
    int* fault;
    i64 batch_shape[AXES + 1];
    View views[VIEWS];
    // What the ops captured. Typed as pointers, the addresses among them are known to be global.
    const char* values[VALUES + 1];
};

// @ops

struct Batch {
    i64 flat, index[AXES + 1];

    DEVICE Batch(const Args& args, i64 number) : flat(AXES ? number : 0) {
        for (int axis = AXES - 1; axis >= 0; axis--) {
            index[axis] = axis ? number % args.batch_shape[axis] : number;
            number /= args.batch_shape[axis];
        }
    }

    DEVICE char* address(const View& view, i64 row, i64 column) const {
        char* at = view.base + row * view.row_stride;
        for (int axis = 0; axis < AXES; axis++) at += index[axis] * view.batch_strides[axis];
        return at + column * view.column_stride;
    }
};

template <class T, int N> struct alignas(N * sizeof(T)) Vector { T lanes[N]; };

#define EACH(t, count) _Pragma("unroll") for (int t = 0; t < count; t++)

// Where a tuple's members lie, each in its own array.
template <class T> struct Cursor {
    char* at[T::size];

    Cursor() = default;

    DEVICE Cursor(const View* views, const Batch& batch, i64 row, i64 column) {
        EACH(member, T::size) at[member] = batch.address(views[member], row, column);
    }

    DEVICE void advance(const View* views, int columns) {
        EACH(member, T::size) at[member] += columns * views[member].column_stride;
    }

    // These move N tuples, whose members lie side by side in their arrays.
    template <int N, int MEMBER = 0> DEVICE void read(T* to) const {
        auto vector = *(const Vector<Member<MEMBER, T>, N>*)at[MEMBER];
        EACH(lane, N) get<MEMBER>(to[lane]) = vector.lanes[lane];
        if constexpr (MEMBER + 1 < T::size) read<N, MEMBER + 1>(to);
    }

    template <int N, int MEMBER = 0> DEVICE void write(T* from) const {
        Vector<Member<MEMBER, T>, N> vector;
        EACH(lane, N) vector.lanes[lane] = get<MEMBER>(from[lane]);
        *(decltype(vector)*)at[MEMBER] = vector;
        if constexpr (MEMBER + 1 < T::size) write<N, MEMBER + 1>(from);
    }
};

// One operand's way from global memory to the registers. "Width" is its m or n axis.
template <class Side, int BLOCK, int TILE> struct Panel {
    using Raw = typename Side::Raw;
    using Element = typename Side::Element;
    // A load covers LANES_W x LANES_P elements, one of which is 1. The extent is a multiple of the other.
    static constexpr int LANES = Side::LANES;
    static constexpr int LANES_P = Side::ALONG_DEPTH ? LANES : 1, LANES_W = LANES / LANES_P;
    static constexpr int LOADS = BLOCK * STEP / LANES, ROUNDS = (LOADS + THREADS - 1) / THREADS;
    // A thread's rows come in groups that one load from shared memory fetches.
    static constexpr int WIDEST = sizeof(Element) > 4 ? 2 : 4, GROUP = TILE < WIDEST ? TILE : WIDEST;
    // A stage is [STEP][PITCH]. The padding spreads transposing stores over the banks.
    static constexpr int PITCH = BLOCK + GROUP, BYTES = (STEP * PITCH * sizeof(Element) + 15) / 16 * 16;

    const Args& args;
    const Batch& batch;
    int thread;                // This thread's place along the width.
    Element *target, *source;  // Its first element to stage, and to fold, in the first stage.
    Cursor<Raw> cursors[ROUNDS];
    Raw held[ROUNDS][LANES];

    DEVICE Panel(const Args& args, const Batch& batch, char* shared, int thread)
        : args(args), batch(batch), thread(thread), target((Element*)shared + place(threadIdx.x % THREADS)),
          source((Element*)shared + thread * GROUP) {}

    // Where in the block a load starts. Consecutive loads lie next to each other in global memory.
    static constexpr int LINE = (Side::ALONG_DEPTH ? STEP : BLOCK) / LANES;
    static DEVICE int row(u32 load) { return Side::ALONG_DEPTH ? load / LINE : load % LINE * LANES; }
    static DEVICE int depth(u32 load) { return Side::ALONG_DEPTH ? load % LINE * LANES : load / LINE; }
    static DEVICE int place(u32 load) { return depth(load) * PITCH + row(load); }

    // How many of the block's rows from `first` exist.
    DEVICE int extent(i64 first) const { return lesser<i64>(Side::width(args) - first, BLOCK); }

    // Where in the block this thread's row number t lies.
    static DEVICE int spread(int t) { return t / GROUP * (BLOCK / TILE) * GROUP + t % GROUP; }
    DEVICE int offset(int t) const { return thread * GROUP + spread(t); }

    // The index of that row, or of the row that it repeats.
    DEVICE i64 index(i64 first, int t) const {
        int lane = u32(offset(t)) % LANES_W;
        return first + (lesser(offset(t) - lane, extent(first) - LANES_W) + lane);
    }

    // Calls visit(round, i, p) with the first indices of each of this thread's loads.
    template <class Visit> DEVICE void loads(i64 first, i64 from, int steps, Visit visit) {
        EACH(round, ROUNDS) {
            u32 load = round * THREADS + threadIdx.x % THREADS;
            if (LOADS < THREADS && load >= LOADS) break;
            visit(round, first + lesser(row(load), extent(first) - LANES_W),
                  from + lesser(depth(load), steps - LANES_P));
        }
    }

    DEVICE void seek(i64 first, i64 from, int steps) {
        loads(first, from, steps, [&](int round, i64 i, i64 p) {
            cursors[round] = Cursor<Raw>(args.views + Side::VIEW, batch, i, p);
        });
    }

    // Reads the step at the cursors, and moves them to the next.
    DEVICE void fetch() {
        loads(0, 0, STEP, [&](int round, i64, i64) {
            cursors[round].template read<LANES>(held[round]);
            cursors[round].advance(args.views + Side::VIEW, STEP);
        });
    }

    // Puts what `fetch` got into shared memory. Returns whether any of it rules out the shortcut.
    DEVICE bool stage(int buffer, i64 first, i64 from, int steps, int& fault) {
        bool found = false;
        loads(first, from, steps, [&](int round, i64 i, i64 p) {
            constexpr int RUN = LANES_W < GROUP ? LANES_W : GROUP;  // Elements in one store.
            Element* to = (Element*)((char*)target + buffer) + place(round * THREADS);
            EACH(store, LANES / RUN) {
                int dw = store * RUN % LANES_W, dp = store * RUN / LANES_W;
                Vector<Element, RUN> run;
                EACH(lane, RUN) {
                    Raw raw = held[round][store * RUN + lane];
                    run.lanes[lane] = Side::prepare(args, fault, raw, i + dw + lane, p + dp, batch.flat);
                    if constexpr (SHORTCUT)
                        found |= hazard(args, fault, Tuple<Element>{run.lanes[lane]}).head;
                }
                *(decltype(run)*)(to + dp * PITCH + dw) = run;
            }
        });
        return found;
    }

    // This thread's elements at depth from + p.
    DEVICE void fragment(Element* to, int buffer, i64 first, i64 from, int p, int& fault) const {
        if constexpr (STAGES) {
            Element* line = (Element*)((char*)source + buffer) + p * PITCH;
            EACH(group, TILE / GROUP) {
                auto vector = *(const Vector<Element, GROUP>*)(line + spread(group * GROUP));
                EACH(lane, GROUP) to[group * GROUP + lane] = vector.lanes[lane];
            }
        } else {
            EACH(t, TILE) {
                Raw raw;
                Cursor<Raw>(args.views + Side::VIEW, batch, index(first, t), from + p).template read<1>(&raw);
                to[t] = Side::prepare(args, fault, raw, index(first, t), from + p, batch.flat);
            }
        }
    }
};
