// One operand's way from global memory to the registers. "Width" is its m or n axis.

template <class Side, int BLOCK, int TILE> struct Panel {
    using Raw = typename Side::Raw;
    using Element = typename Side::Element;
    // A load covers LANES_W x LANES_P elements, one of which is 1. The extent is a multiple of the other.
    static constexpr int LANES = Side::LANES;
    static constexpr int LANES_P = Side::ALONG_DEPTH ? LANES : 1, LANES_W = LANES / LANES_P;
    static constexpr int LOADS = BLOCK * STEP / LANES, ROUNDS = (LOADS + THREADS - 1) / THREADS;
    // A thread's rows come in groups that one load from shared memory fetches.
    static constexpr int GROUP = GROUP_OF<Element, TILE>;
    // A stage is [STEP][PITCH]. The padding spreads transposing stores over the banks.
    static constexpr int PITCH = BLOCK + GROUP, BYTES = ALIGNED<STEP * PITCH * sizeof(Element)>;

    const Args& args;
    const Batch& batch;
    Place where;
    int thread;                // This thread's place along the width.
    Element *target, *source;  // Its first element to stage, and to fold, in the first stage.
    Cursor<Raw> cursors[ROUNDS];
    Raw held[ROUNDS][LANES];

    DEVICE Panel(const Args& args, const Batch& batch, Place where, char* shared, int thread)
        : args(args), batch(batch), where(where), thread(thread),
          target((Element*)shared + place(threadIdx.x % THREADS)), source((Element*)shared + thread * GROUP) {}

    // Where in the block a load starts. Consecutive loads lie next to each other in global memory.
    static constexpr int LINE = (Side::ALONG_DEPTH ? STEP : BLOCK) / LANES;
    static DEVICE int row(u32 load) { return Side::ALONG_DEPTH ? load / LINE : load % LINE * LANES; }
    static DEVICE int depth(u32 load) { return Side::ALONG_DEPTH ? load % LINE * LANES : load / LINE; }
    static DEVICE int place(u32 load) { return depth(load) * PITCH + row(load); }

    // Where in the block this thread's row number t lies.
    static DEVICE int spread(int t) { return t / GROUP * (BLOCK / TILE) * GROUP + t % GROUP; }
    DEVICE int offset(int t) const { return thread * GROUP + spread(t); }

    // The index of that row, or of the row that it repeats.
    DEVICE i64 index(Span span, int t) const { return index_at(span, offset(t)); }
    static DEVICE i64 index_at(Span span, int offset) {
        int lane = u32(offset) % LANES_W;
        return span.first + (lesser(offset - lane, span.extent - LANES_W) + lane);
    }

    // Calls visit(round, i, p) with the first indices of each of this thread's loads.
    template <class Visit> DEVICE void loads(Span span, i64 from, int steps, Visit visit) {
        EACH(round, ROUNDS) {
            u32 load = round * THREADS + threadIdx.x % THREADS;
            if (LOADS < THREADS && load >= LOADS) break;
            visit(round, span.first + lesser(row(load), span.extent - LANES_W),
                  from + lesser(depth(load), steps - LANES_P));
        }
    }

    DEVICE void seek(Span span, i64 from, int steps) {
        loads(span, from, steps, [&](int round, i64 i, i64 p) {
            cursors[round] = Cursor<Raw>(args.views + Side::VIEW, batch, i, p);
        });
    }

    // Reads the step at the cursors, and moves them to the next.
    DEVICE void fetch() {
        loads({0, BLOCK}, 0, STEP, [&](int round, i64, i64) {
            cursors[round].template read<LANES>(held[round]);
            cursors[round].advance(args.views + Side::VIEW, STEP);
        });
    }

    // Puts what `fetch` got into shared memory. Returns whether any of it rules out the shortcut.
    DEVICE bool stage(int buffer, Span span, i64 from, int steps, int& fault) {
        bool found = false;
        loads(span, from, steps, [&](int round, i64 i, i64 p) {
            constexpr int RUN = LANES_W < GROUP ? LANES_W : GROUP;  // Elements in one store.
            Element* to = (Element*)((char*)target + buffer) + place(round * THREADS);
            EACH(store, LANES / RUN) {
                int dw = store * RUN % LANES_W, dp = store * RUN / LANES_W;
                Vector<Element, RUN> run;
                EACH(lane, RUN) {
                    Raw raw = held[round][store * RUN + lane];
                    run.lanes[lane] = Side::prepare(args, fault, raw, i + dw + lane, p + dp, where);
                    if constexpr (SHORTCUT) found |= hazard(args, fault, run.lanes[lane]).head;
                }
                *(decltype(run)*)(to + dp * PITCH + dw) = run;
            }
        });
        return found;
    }

    // This thread's elements at depth from + p.
    DEVICE void fragment(Element* to, int buffer, Span span, i64 from, int p, int& fault) const {
        if constexpr (STAGES) {
            Element* line = (Element*)((char*)source + buffer) + p * PITCH;
            EACH(group, TILE / GROUP) {
                auto vector = *(const Vector<Element, GROUP>*)(line + spread(group * GROUP));
                EACH(lane, GROUP) to[group * GROUP + lane] = vector.lanes[lane];
            }
        } else {
            EACH(t, TILE) {
                Raw raw;
                Cursor<Raw>(args.views + Side::VIEW, batch, index(span, t), from + p).template read<1>(&raw);
                to[t] = Side::prepare(args, fault, raw, index(span, t), from + p, where);
            }
        }
    }
};
