// The totals that the parts along n leave of a fold over j, and the pass that merges them.

// A float32 sum is at most this many terms long before it joins a total. It then drifts by 8 roundings at most.
constexpr int RUN = 32;

// `row` counts through the batch.
DEVICE Total& total_of(const Args& args, i64 part, i64 row, i64 column) {
    return ((Total*)args.totals)[(part * args.batches * args.m + row) * args.extent + column];
}

// A thread for each output.
KERNEL conclude(const Args args) {
    i64 number = i64(blockIdx.x) * THREADS + threadIdx.x, row = number / args.extent, column = number % args.extent;
    if (row >= args.batches * args.m) return;
    int fault = NO_FAULT;
    Total total = convert<Total>(init_c(args, fault));
    for (i64 part = 0; part < args.split_n; part++)
        total = merge_c(args, fault, total, total_of(args, part, row, column));
    output(args, Batch(args, row / args.m), row % args.m, column, total);
    if (fault != NO_FAULT) atomicMin(args.fault, fault);
}
