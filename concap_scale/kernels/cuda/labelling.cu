// A running first argmax. Row `i * n_slopes + u - 1` of all the scores belongs to class u of concept i, and
// `scores` holds rows [start, stop) of them. A concept that `stop` cuts in two leaves its best scores so far in
// `carry_out`, which is the next launch's `carry_in`. One thread per concept and point.
extern "C" __global__ void keep_best(const float* __restrict__ scores, const float* __restrict__ offsets,
                                     const float* __restrict__ carry_in, float* __restrict__ carry_out,
                                     label_t* __restrict__ labels, i64 start, i64 stop, i64 n_slopes,
                                     i64 n_points) {
    const i64 concept_index = start / n_slopes + thread_number() / n_points;
    const i64 point = thread_number() % n_points;
    const i64 first = concept_index * n_slopes, end = first + n_slopes;
    if (first >= stop) return;

    const float* offset = offsets + concept_index * (n_slopes + 1);
    label_t* label = labels + concept_index * n_points + point;
    const bool begun = first < start;
    float best = begun ? carry_in[point] : offset[0];
    label_t winner = begun ? *label : 0;
    for (i64 row = begun ? start : first; row < smaller(end, stop); ++row) {
        const i64 u = row - first + 1;
        const float score = scores[(row - start) * n_points + point] + offset[u];
        if (score > best) {  // strictly, so that the first of equals stays
            best = score;
            winner = label_t(u);
        }
    }
    *label = winner;
    if (end > stop) carry_out[point] = best;
}
