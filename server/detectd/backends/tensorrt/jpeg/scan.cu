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
    unsigned words[WINDOW / 4 + 4];     // the first bit on top
    unsigned markers[WINDOW / 32 + 2];  // a bit for each byte

    __device__ int byte(int at) const { return words[at / 4] >> 24 - at % 4 * 8 & 0xFF; }

    // The first marker in these bytes, as a bit; or else some bit past them.
    __device__ int next_marker(int from, int to) const {
        for (; from < to; from = from / 32 * 32 + 32)
            if (const unsigned ahead = markers[from / 32] >> from % 32)
                return 8 * (from + __ffs(ahead) - 1);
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

// Puts a raw piece's bytes, from `first` on, at `at` in the window, or else only counts them.
// Returns where they end. The file's end is a marker.
template <bool STORE>
__device__ unsigned unstuff(Window& window, unsigned at, const File& file, int piece, int first) {
    bool escaped = piece > first && piece <= file.length && file.data[piece - 1] == 0xFF;
    const int last = min(piece + RAW_PIECE, file.length + 1);
    const auto fetch = [&](int from) {
        return from < file.length ? *reinterpret_cast<const uint4*>(file.data + from) : uint4{};
    };
    uint4 ahead = fetch(piece);
#pragma unroll 1
    for (int from = piece; from < last; from += 16) {
        const unsigned words[] = {ahead.x, ahead.y, ahead.z, ahead.w}, start = at;
        ahead = fetch(from + 16);
        unsigned markers = 0;
#pragma unroll
        for (int i = 0; i < 16; ++i) {
            const bool ended = from + i == file.length,
                       wanted = from + i >= first & from + i < last;
            const unsigned byte = ended ? 0 : words[i / 4] >> i % 4 * 8 & 0xFF;
            const bool kept = wanted & (escaped | byte != 0xFF);
            if (STORE && kept)
                reinterpret_cast<unsigned char*>(window.words)[at ^ 3] =
                    escaped & !byte ? 0xFF : byte;
            markers |= (ended | kept & escaped & byte != 0) << at - start;
            at += kept, escaped = wanted & byte == 0xFF;
        }
        if (STORE && markers) {
            atomicOr(&window.markers[start / 32], markers << start % 32);
            atomicOr(&window.markers[start / 32 + 1], __funnelshift_l(markers, 0, start));
        }
    }
    return at;
}

// Returns the window's bytes, less the last thread's: those are only looked ahead into.
__device__ int fill(Window& window, const File& file, int start, int first, int (&sums)[THREADS]) {
    for (int i = threadIdx.x; i < WINDOW / 32 + 2; i += THREADS) window.markers[i] = 0;
    const int piece = start + threadIdx.x * RAW_PIECE;
    unstuff<true>(window, sum_before(unstuff<false>(window, 0, file, piece, first), sums), file,
                  piece, first);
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

// `begin` and `end` are bytes of the window. Each symbol waits for the one before, and every lane
// of the warp for any lane's branch: so the loop has one branch, for what is rare.
template <bool GUESSING>
__device__ Reading read_piece(const File& file, const Scan& scan, const Window& window, int begin,
                              int end, State entry, int blocks, const unsigned char* unzigzag) {
    const int last_block = file.mcu_blocks() - 1, interval = scan.interval;
    int bit = 8 * begin + entry.skip, block = entry.block, coefficient = entry.coefficient;
    int marker = window.next_marker(bit / 8, end + 4);
    bool restarted = entry.restarted, sound = true;
    const Table* const tables = scan.tables[0];
    int table = 2 * file.component(block) + (coefficient > 0);
    unsigned high = window.words[bit >> 5], low = window.words[(bit >> 5) + 1];
    while (bit < 8 * end && (GUESSING || blocks < file.blocks)) {
        const unsigned bits = __funnelshift_l(low, high, bit), ahead = window.words[(bit >> 5) + 2];
        const bool between_mcus = coefficient == 0 && block == 0;
        Step step = tables[table].lookup(bits);
        if (unsigned(step.bits() - 1) >= unsigned(marker - bit)) {
            step = tables[table].search(bits >> 16, coefficient > 0);
            if (bit + step.bits() > marker) {  // what is left before it can only be padding
                const int expected =
                    GUESSING || !interval ? -1 : RST0 + (blocks / interval + 7) % 8;
                sound &= between_mcus && !restarted && marker - bit < 8 &&
                         window.byte(marker / 8) == expected;
                bit = marker + 8, block = coefficient = table = 0, restarted = true;
                high = window.words[bit >> 5], low = window.words[(bit >> 5) + 1];
                marker = window.next_marker(bit / 8, end + 4);
                continue;
            }
        }
        if (!GUESSING && interval && between_mcus)
            sound &= restarted == (blocks && blocks % interval == 0);
        const bool next_word = (bit & 31) + step.bits() >= 32;
        high = next_word ? low : high, low = next_word ? ahead : low;
        bit += step.bits(), coefficient += step.coefficients(), restarted = false;
        sound &= coefficient <= 64 | step.coefficients() == Step::END_OF_BLOCK;
        if (KEEP && !GUESSING) {
            const int range = 1 << step.value_bits(), value = bits >> 32 - step.bits() & range - 1;
            short* target = file.coefficients + 64ll * blocks + unzigzag[coefficient - 1 & 63];
            if (range > 1) *target = 2 * value < range ? value - range + 1 : value;
        }
        const bool done = coefficient >= 64;
        const int following = block == last_block ? 0 : block + 1;
        table = done ? 2 * file.component(following) : table | 1;
        block = done ? following : block, coefficient = done ? 0 : coefficient, blocks += done;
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
        for (int mcu = thread * run; mcu < min(thread * run + run, file.blocks);
             mcu += mcu_blocks) {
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
        for (int c = 0; c < 3; ++c)
            last[c] = (restarts[earlier] ? 0 : last[c]) + totals[earlier][c];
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
