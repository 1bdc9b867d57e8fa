// Points [start, start + n_points) of `labels` (n_rows, stride) as `hot` (n_rows, n_classes, n_points). With the
// class outside the point, a thread reads its GROUP labels once and a warp writes 512 adjacent bytes per class.
extern "C" __global__ void one_hot(const label_t* __restrict__ labels, signed char* __restrict__ hot, i64 n_rows,
                                   i64 stride, i64 start, i64 n_points, i64 n_classes) {
    const i64 row = thread_number() / (n_points / GROUP);
    const i64 point = thread_number() % (n_points / GROUP) * GROUP;
    if (row >= n_rows) return;

    const Group group(labels + row * stride + start + point);
    for (unsigned u = 0; u < n_classes; ++u) {
        unsigned words[4] = {};
#pragma unroll
        for (int k = 0; k < GROUP; ++k) words[k / 4] |= unsigned(group[k] == u) << (k % 4 * 8);
        *reinterpret_cast<uint4*>(hot + (row * n_classes + u) * n_points + point) =
            make_uint4(words[0], words[1], words[2], words[3]);
    }
}

// How many of the labels in two words differ. Adding LOW carries into a label's top bit if a lower bit is set.
__device__ inline int differing(unsigned a, unsigned b) {
    constexpr unsigned LOW = sizeof(label_t) == 1 ? 0x7f7f7f7fu : 0x7fff7fffu;
    const unsigned x = a ^ b;
    return __popc((((x & LOW) + LOW) | x) & ~LOW);
}

// Adds the agreements of `a` (n_a, n_points) and `b` (n_b, n_points) to `counts` (n_a, n_b), at a cost that does
// not grow with the classes. A block of GROUP x GROUP threads owns TILE x TILE counts, and takes GROUP words of
// each row at a time through shared memory. Past an edge it reads zeros, which never differ.
extern "C" __global__ void compare(const label_t* __restrict__ a, const label_t* __restrict__ b,
                                   int* __restrict__ counts, i64 n_a, i64 n_b, i64 n_points) {
    constexpr int EACH = TILE / GROUP;
    __shared__ unsigned left[TILE][GROUP + 1], right[TILE][GROUP + 1];  // + 1 spreads a column over the banks
    const unsigned* a_words = reinterpret_cast<const unsigned*>(a);
    const unsigned* b_words = reinterpret_cast<const unsigned*>(b);
    const i64 n_words = n_points / Group::PER_WORD;
    const i64 first_a = i64(blockIdx.y) * TILE, first_b = i64(blockIdx.x) * TILE;
    const int x = threadIdx.x, y = threadIdx.y;

    int differ[EACH][EACH] = {};
    for (i64 start = 0; start < n_words; start += GROUP) {
        const i64 word = start + x;
        for (int r = y; r < TILE; r += GROUP) {
            left[r][x] = word < n_words && first_a + r < n_a ? a_words[(first_a + r) * n_words + word] : 0;
            right[r][x] = word < n_words && first_b + r < n_b ? b_words[(first_b + r) * n_words + word] : 0;
        }
        __syncthreads();
#pragma unroll 4
        for (int k = 0; k < GROUP; ++k) {
#pragma unroll
            for (int i = 0; i < EACH; ++i) {
#pragma unroll
                for (int j = 0; j < EACH; ++j)
                    differ[i][j] += differing(left[i * GROUP + y][k], right[j * GROUP + x][k]);
            }
        }
        __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
#pragma unroll
        for (int j = 0; j < EACH; ++j) {
            const i64 row = first_a + i * GROUP + y, column = first_b + j * GROUP + x;
            if (row < n_a && column < n_b) counts[row * n_b + column] += int(n_points) - differ[i][j];
        }
    }
}
