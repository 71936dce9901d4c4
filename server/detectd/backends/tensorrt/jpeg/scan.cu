// Reads a baseline JPEG's scan: tells whether it holds every block of the picture in sound Huffman
// codes and, with KEEP, stores the blocks' coefficients.
//
// One block takes one file, a window of it at a time, and each thread a piece of the window. A
// thread cannot know where in a symbol its piece begins. It guesses, and as Huffman codes fall into
// step by themselves, it mostly ends right. Threads read again from their neighbour's ending until
// no ending changes.
#include "header.cuh"

constexpr int THREADS = 256;
constexpr int RAW_PIECE = 272;  // bytes that a thread unstuffs
constexpr int WINDOW = THREADS * RAW_PIECE;
constexpr int PATIENCE = 128;   // rounds for a file, and a quarter more for each window

// Part of a scan without the zeros that are stuffed after 0xFF. A marker keeps its second byte.
struct Window {  // _WINDOW_BYTES in files.py
    unsigned words[WINDOW / 4 + 2];     // the first bit on top
    unsigned markers[WINDOW / 32 + 2];  // a bit for each byte

    __device__ unsigned peek(int bit) const { return __funnelshift_l(words[bit / 32 + 1], words[bit / 32], bit); }

    // The first marker in these bytes, as a bit; or else some bit past them.
    __device__ int next_marker(int from, int to) const {
        for (; from < to; from = from / 32 * 32 + 32)
            if (const unsigned ahead = markers[from / 32] >> from % 32) return 8 * (from + __ffs(ahead) - 1);
        return 8 * to;
    }
};

// The sum of the earlier threads' values. `sums` is left holding the running sums.
__device__ int sum_before(int value, int (&sums)[THREADS]) {
    const int thread = threadIdx.x;
    __syncthreads();
    sums[thread] = value;
    for (int step = 1; step < THREADS; step *= 2) {
        __syncthreads();
        const int earlier = thread >= step ? sums[thread - step] : 0;
        __syncthreads();
        sums[thread] += earlier;
    }
    __syncthreads();
    return sums[thread] - value;
}

// Calls emit(byte, is_marker) for a raw piece from `first` on. The file's end is a marker.
template <typename Emit>
__device__ void unstuff(const File& file, int piece, int first, Emit emit) {
    bool escaped = piece > first && piece <= file.length && file.data[piece - 1] == 0xFF;
    for (int at = piece; at < min(piece + RAW_PIECE, file.length); at += 16) {
        const uint4 loaded = *reinterpret_cast<const uint4*>(file.data + at);
        const unsigned words[] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
        for (int i = 0; i < 16; ++i) {
            const int byte = words[i / 4] >> i % 4 * 8 & 0xFF;
            if (at + i < first || at + i >= file.length) continue;
            if (escaped || byte != 0xFF) emit(escaped && !byte ? 0xFF : byte, escaped && byte);
            escaped = byte == 0xFF;
        }
    }
    if (piece <= file.length && file.length < piece + RAW_PIECE) emit(0, true);
}

// Returns the window's bytes, less the last thread's: those are only looked ahead into.
__device__ int fill(Window& window, const File& file, int start, int first, int (&sums)[THREADS]) {
    for (int i = threadIdx.x; i < WINDOW / 32 + 2; i += THREADS) window.markers[i] = 0;
    const int piece = start + threadIdx.x * RAW_PIECE;
    int kept = 0;
    unstuff(file, piece, first, [&](int, bool) { ++kept; });
    int at = sum_before(kept, sums);
    unstuff(file, piece, first, [&](int byte, bool is_marker) {
        reinterpret_cast<unsigned char*>(window.words)[at ^ 3] = byte;
        if (is_marker) atomicOr(&window.markers[at / 32], 1u << at % 32);
        ++at;
    });
    return sums[THREADS - 2];
}

// Where the reading stands as it passes from one piece to the next.
struct alignas(4) State {
    unsigned char skip;         // bits of the next piece that are used up
    unsigned char block;        // of the MCU
    unsigned char coefficient;  // of the block
    bool restarted;             // nothing has been read since a restart marker

    __device__ bool operator!=(const State& other) const {
        return skip != other.skip || block != other.block || coefficient != other.coefficient ||
               restarted != other.restarted;
    }
};

struct Reading {
    State state;
    int blocks;  // finished since the start of the picture; or, while guessing, of the piece
    bool sound;  // a guess calls every marker unsound, since it cannot tell where one is due
};

// `begin` and `end` are bytes of the window.
template <bool GUESSING>
__device__ Reading read_piece(const File& file, const Scan& scan, const Window& window, int begin,
                              int end, State entry, int blocks, const unsigned char* unzigzag) {
    const int mcu_blocks = file.mcu_blocks(), interval = scan.interval;
    int bit = 8 * begin + entry.skip, block = entry.block, coefficient = entry.coefficient;
    int marker = window.next_marker(bit / 8, end + 4);
    const Table* tables = scan.tables[file.component(block)];
    bool restarted = entry.restarted, sound = true;
    while (bit < 8 * end && (GUESSING || blocks < file.blocks)) {
        const bool ac = coefficient > 0, between_mcus = !ac && block == 0;
        const unsigned bits = window.peek(bit);
        const Step step = tables[ac].lookup(bits, ac);
        if (bit + step.bits > marker) {  // what is left before it can only be padding
            const int expected = GUESSING || !interval ? -1 : RST0 + (blocks / interval + 7) % 8;
            sound &= between_mcus && !restarted && marker - bit < 8 && window.peek(marker) >> 24 == expected;
            bit = marker + 8, block = coefficient = 0, tables = scan.tables[0], restarted = true;
            marker = window.next_marker(bit / 8, end + 4);
        } else {
            if (!GUESSING && between_mcus)
                sound &= restarted == (interval && blocks && blocks % interval == 0);
            bit += step.bits, coefficient += step.coefficients, restarted = false;
            sound &= coefficient <= 64 || step.coefficients == Step::END_OF_BLOCK;
            if (KEEP && !GUESSING && step.value_bits && coefficient <= 64) {
                const int range = 1 << step.value_bits, value = bits >> 32 - step.bits & range - 1;
                file.coefficients[64ll * blocks + unzigzag[coefficient - 1]] =
                    2 * value < range ? value - range + 1 : value;
            }
            if (coefficient >= 64) {
                coefficient = 0, block = block + 1 < mcu_blocks ? block + 1 : 0, ++blocks;
                tables = scan.tables[file.component(block)];
            }
        }
    }
    using Byte = unsigned char;
    return {{Byte(bit - 8 * end), Byte(block), Byte(coefficient), restarted}, blocks, sound};
}

// A block's first coefficient is coded as its difference from the component's last one, except
// after a restart. Each thread takes a run of MCUs: once to total them, and once to rewrite them.
__device__ void undo_differences(const File& file, int interval) {
    __shared__ int totals[THREADS][3];
    __shared__ bool restarts[THREADS];
    const int thread = threadIdx.x, mcu_blocks = file.mcu_blocks(), luma = file.across * file.down;
    const int run = ((file.blocks / mcu_blocks - 1) / THREADS + 1) * mcu_blocks;
    int last[3] = {};
    const auto walk = [&](bool rewrite) {
        bool restarted = false;
        for (int mcu = thread * run; mcu < min(thread * run + run, file.blocks); mcu += mcu_blocks) {
            if (interval && mcu % interval == 0) last[0] = last[1] = last[2] = 0, restarted = true;
            short* first = file.coefficients + 64ll * mcu;
            int values[6];  // four luma and two chroma at most; all are fetched before any is used
#pragma unroll
            for (int i = 0; i < 6; ++i) {
                const int block = i < 4 ? i : luma + i - 4;
                values[i] = (i < 4 ? i < luma : block < mcu_blocks) ? first[64 * block] : 0;
            }
#pragma unroll
            for (int i = 0; i < 6; ++i) {
                const int block = i < 4 ? i : luma + i - 4, sum = last[max(i - 3, 0)] += values[i];
                if (rewrite && (i < 4 ? i < luma : block < mcu_blocks)) first[64 * block] = sum;
            }
        }
        return restarted;
    };
    restarts[thread] = walk(false);
    for (int c = 0; c < 3; ++c) totals[thread][c] = last[c], last[c] = 0;
    __syncthreads();
    for (int earlier = 0; earlier < thread; ++earlier)
        for (int c = 0; c < 3; ++c) last[c] = (restarts[earlier] ? 0 : last[c]) + totals[earlier][c];
    walk(true);
}

extern __shared__ Window windows[];

extern "C" __global__ void __launch_bounds__(THREADS) read_scan(File* files) {
    __shared__ Scan scan;
    __shared__ State entries[THREADS + 1];
    __shared__ int sums[THREADS];
    __shared__ unsigned char unzigzag[64];
    const int thread = threadIdx.x;
    if (thread == 0) read_header(files[blockIdx.x], scan), files[blockIdx.x].sound = false;
    if (thread < 64) unzigzag[thread] = UNZIGZAG[thread];
    __syncthreads();
    if (!scan.start) return;
    const File file = files[blockIdx.x];
    build_tables(file, scan);

    State carried = {};
    int finished = 0, patience = PATIENCE;
    for (int start = scan.start / 16 * 16; finished < file.blocks; start += WINDOW - RAW_PIECE) {
        if (start > file.length) return;
        const int size = fill(*windows, file, start, scan.start, sums);
        // An odd number of words, against bank conflicts.
        const int piece = 4 * (max(size / (4 * THREADS) + 1, 16) | 1);
        const int begin = min(thread * piece, size), end = min(begin + piece, size);
        State entry = entries[thread] = thread ? State{} : carried;

        Reading reading = {};
        patience += PATIENCE / 4;
        for (bool stale = begin < end; __syncthreads_or(stale);) {
            if (--patience < 0) return;  // the CPU will decide
            if (stale) {
                reading = read_piece<true>(file, scan, *windows, begin, end, entry, 0, unzigzag);
                entries[thread + 1] = reading.state;
            }
            __syncthreads();
            stale = entries[thread] != entry && begin < end;
            entry = entries[thread];
        }

        const int before = finished + sum_before(reading.blocks, sums);
        if (KEEP || scan.interval || !reading.sound)
            reading = read_piece<false>(file, scan, *windows, begin, end, entry, before, unzigzag);
        carried = entries[(size + piece - 1) / piece], finished += sums[THREADS - 1];
        if (__syncthreads_or(!reading.sound)) return;
    }
    if (KEEP) undo_differences(file, scan.interval);
    files[blockIdx.x].sound = true;
}
