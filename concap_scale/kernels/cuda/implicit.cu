// The implicit product; __init__.py explains codes and tables. `codes` is (n_codes, n_rows), with n_rows a multiple
// of GROUP; `vectors` and `product` are (n_rows, width), with width a multiple of LANES. Every sum belongs to one
// thread, which adds in a fixed order: there are no atomics, and the result is the same every time.

// Rows [first_row, first_row + height) of `codes`, from `labels` (height, n_points). One thread per code and row.
extern "C" __global__ void encode(const label_t* __restrict__ labels, label_t* __restrict__ codes, i64 height,
                                  i64 n_points, i64 n_classes, i64 n_digits, i64 first_row, i64 n_rows) {
    const i64 code = thread_number() / height, row = thread_number() % height;
    const i64 first = code * n_digits;
    if (first >= n_points) return;

    i64 entry = 0;
    for (i64 point = smaller(first + n_digits, n_points) - 1; point >= first; --point)
        entry = entry * n_classes + labels[row * n_points + point];
    codes[code * n_rows + first_row + row] = label_t(entry);
}

// The inverse: `labels` (height, width) at some rows and points of `codes`. One thread per label.
extern "C" __global__ void decode(const label_t* __restrict__ codes, const int* __restrict__ rows,
                                  const int* __restrict__ points, label_t* __restrict__ labels, i64 height, i64 width,
                                  i64 n_classes, i64 n_digits, i64 n_rows) {
    if (thread_number() >= height * width) return;
    const i64 row = rows[thread_number() / width], point = points[thread_number() % width];

    unsigned entry = codes[point / n_digits * n_rows + row];
    for (i64 digit = point % n_digits; digit > 0; --digit) entry /= unsigned(n_classes);
    labels[thread_number()] = label_t(entry % unsigned(n_classes));
}

// Adds each row of `vectors` to the entry that its code names, in `sums` (segments, n_entries, n_codes, width).
// A warp takes one code, LANES columns, WINDOW entries and, of the runs of FLUSH_ROWS rows, every gridDim.z-th.
extern "C" __global__ void __launch_bounds__(LANES * SCATTER_WARPS)
    scatter(const label_t* __restrict__ codes, const float* __restrict__ vectors, double* __restrict__ sums,
            i64 n_codes, i64 n_rows, i64 n_entries, i64 width) {
    __shared__ float windows[SCATTER_WARPS][WINDOW][LANES];
    const int lane = threadIdx.x, warp = threadIdx.y;
    const i64 code = i64(blockIdx.y) * SCATTER_WARPS + warp;
    if (code >= n_codes) return;
    const i64 column = blockIdx.x % (width / LANES) * LANES + lane;
    const unsigned first_entry = blockIdx.x / (width / LANES) * WINDOW;
    const unsigned n_here = smaller(WINDOW, n_entries - first_entry);

    for (i64 start = i64(blockIdx.z) * FLUSH_ROWS; start < n_rows; start += i64(gridDim.z) * FLUSH_ROWS) {
        for (unsigned entry = 0; entry < n_here; ++entry) windows[warp][entry][lane] = 0;
        for (i64 row = start; row < smaller(start + FLUSH_ROWS, n_rows); row += GROUP) {
            const Group group(codes + code * n_rows + row);
            float values[GROUP];  // all the loads are in flight before the first is needed
#pragma unroll
            for (int k = 0; k < GROUP; ++k) values[k] = vectors[(row + k) * width + column];
#pragma unroll
            for (int k = 0; k < GROUP; ++k) {
                const unsigned entry = group[k] - first_entry;  // wraps around below the window
                if (entry < n_here) windows[warp][entry][lane] += values[k];
            }
        }
        for (unsigned entry = 0; entry < n_here; ++entry) {
            const i64 at = ((blockIdx.z * n_entries + first_entry + entry) * n_codes + code) * width + column;
            sums[at] += windows[warp][entry][lane];
        }
    }
}

// Adds to each row of `product` the entries of `table` (n_entries, n_codes, width) that its codes name.
// A warp takes GROUP rows and LANES columns.
extern "C" __global__ void __launch_bounds__(LANES * GATHER_WARPS)
    gather(const label_t* __restrict__ codes, const float* __restrict__ table, double* __restrict__ product,
           i64 n_codes, i64 n_rows, i64 width) {
    const i64 row = (i64(blockIdx.x) * GATHER_WARPS + threadIdx.y) * GROUP;
    const i64 column = i64(blockIdx.y) * LANES + threadIdx.x;
    if (row >= n_rows) return;

    for (i64 start = 0; start < n_codes; start += FLUSH_CODES) {
        float recent[GROUP] = {};
        for (i64 code = start; code < smaller(start + FLUSH_CODES, n_codes); ++code) {
            const Group group(codes + code * n_rows + row);
            const float* entries = table + code * width + column;
#pragma unroll
            for (int k = 0; k < GROUP; ++k) recent[k] += entries[group[k] * (n_codes * width)];
        }
#pragma unroll
        for (int k = 0; k < GROUP; ++k) product[(row + k) * width + column] += recent[k];
    }
}
