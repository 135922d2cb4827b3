// Which pairs a block of threads takes: one strip of rows, against one part of the columns that the domain has for it.

// At most BLOCK_M consecutive rows, or BLOCK_N columns.
struct Span {
    i64 first;
    int extent;
};

struct Walk {
    Span rows;
    i64 block = 0;  // Of the domain.
    i64 at, stop;   // The part's columns that are still to come.
    const Range *range, *end_range;

    DEVICE Walk(const Args& args, i64 number, i64 part) {
        i64 begin = 0, end = args.n, span = args.span;
        if constexpr (RANGED) {
            Strip strip = args.strips[number];
            rows = {strip.first_row, int(strip.rows)}, block = strip.block;
            range = args.ranges + strip.first_range, end_range = args.ranges + strip.end_range;
            end = 0;
            if (range < end_range) begin = range->begin, end = end_range[-1].end;
        } else {
            rows = {number * BLOCK_M, int(lesser<i64>(args.m - number * BLOCK_M, BLOCK_M))};
        }
        if constexpr (BANDED) {
            begin = greater(begin, rows.first + args.low);
            end = greater(begin, lesser(end, rows.first + rows.extent + args.high));
        }
        if constexpr (RANGED || BANDED) span = ((end - begin - 1) / (args.split_n * BLOCK_N) + 1) * BLOCK_N;
        at = begin + part * span;
        stop = lesser(at + span, end);
    }

    // The next columns, which rise. After the last ones the extent is 0.
    DEVICE Span next() {
        i64 end = stop;
        if constexpr (RANGED) {
            while (range < end_range && range->end <= at) range++;
            if (range == end_range) return {at, 0};
            at = greater(at, range->begin), end = lesser(end, range->end);
        }
        Span columns = {at, int(greater<i64>(lesser<i64>(end - at, BLOCK_N), 0))};
        at += columns.extent;
        return columns;
    }
};
