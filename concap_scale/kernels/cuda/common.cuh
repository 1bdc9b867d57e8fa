// `label_t` and the sizes in capitals come from device.py. Arrays are C-contiguous. Every scalar argument is an
// i64, which is how a Python int arrives, and so is every index into an array.

using i64 = long long;

// The thread's place in a one-dimensional grid.
__device__ inline i64 thread_number() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }

__device__ inline i64 smaller(i64 a, i64 b) { return a < b ? a : b; }

// GROUP consecutive labels, read 16 bytes at a time from an address that is a multiple of 16.
struct Group {
    static constexpr int PER_WORD = 4 / sizeof(label_t);
    unsigned words[GROUP / PER_WORD];

    __device__ explicit Group(const label_t* labels) {
#pragma unroll
        for (int k = 0; k < GROUP / PER_WORD; k += 4) {
            const uint4 four = reinterpret_cast<const uint4*>(labels)[k / 4];
            words[k] = four.x, words[k + 1] = four.y, words[k + 2] = four.z, words[k + 3] = four.w;
        }
    }

    __device__ unsigned operator[](int k) const {
        return label_t(words[k / PER_WORD] >> (k % PER_WORD * 8 * sizeof(label_t)));
    }
};
