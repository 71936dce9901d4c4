// Reads a baseline JPEG's scan: stores its blocks' coefficients, and tells whether it holds every
// block of the picture in sound Huffman codes.
//
// blockIdx.x is the file, blockIdx.y a window of it, and each thread takes a piece of the window.
// A thread cannot know where in a symbol its piece begins. It guesses, and as Huffman codes fall
// into step by themselves, it mostly ends right. Threads read again from their neighbour's ending
// until no ending changes. A window starts LEAD_IN pieces early, so that it has nearly always
// fallen into step by the time that the window before it tells where it ended.
#include "window.cuh"

constexpr int LAST = THREADS - 1;  // its piece is only looked ahead into
constexpr int STRIDE = (LAST - LEAD_IN) * PIECE;
// Rounds that a file's windows may take one after another. Past that, the CPU is quicker.
constexpr int PATIENCE = 512;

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
    bool sound;  // means nothing in a guess
};

// What a window tells the next one. It is zero until then.
union Link {
    struct {
        State state;
        int blocks_and_one;
    } told;
    unsigned long long bits;
};

// Each symbol waits for the one before, and every lane of the warp for any lane's branch: so the
// loop has one branch, for what is rare.
template <bool GUESSING>
__device__ Reading read_piece(const Layout& layout, const Scan& scan, const Window& window,
                              Range bytes, State entry, int blocks, const unsigned char* unzigzag) {
    const int last_block = layout.mcu_blocks() - 1, interval = layout.interval, end = bytes.end;
    int bit = 8 * bytes.begin + entry.skip, block = entry.block, coefficient = entry.coefficient;
    int marker = window.next_marker(bit / 8, end + 4);
    bool restarted = entry.restarted, sound = true;
    const Table* const tables = scan.tables[0];
    int table = 2 * layout.component(block) + (coefficient > 0);
    unsigned high = window.words[bit >> 5], low = window.words[(bit >> 5) + 1];
    while (bit < 8 * end && (GUESSING || blocks < layout.blocks)) {
        const unsigned bits = __funnelshift_l(low, high, bit), ahead = window.words[(bit >> 5) + 2];
        const bool first = coefficient == 0, between_mcus = first && block == 0;
        Step step = tables[table].lookup(bits);
        if (unsigned(step.bits() - 1) >= unsigned(marker - bit)) {
            step = tables[table].search(bits >> 16, !first);
            if (bit + step.bits() > marker) {  // what is left before it can only be padding
                if (!GUESSING)
                    sound &= interval && between_mcus && !restarted && marker - bit < 8 &&
                             window.byte(marker / 8) == RST0 + (blocks / interval + 7) % 8;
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
        if (!GUESSING) {
            sound &= coefficient <= 64 | step.coefficients() == Step::END_OF_BLOCK;
            const int range = 1 << step.value_bits(), value = bits >> 32 - step.bits() & range - 1;
            const int index =
                first ? 64 * layout.blocks + blocks : 64 * blocks + unzigzag[coefficient - 1 & 63];
            if (first | range > 1)
                layout.coefficients[index] = 2 * value < range ? value - range + 1 : value;
        }
        const bool done = coefficient >= 64;
        const int following = block == last_block ? 0 : block + 1;
        table = done ? 2 * layout.component(following) : table | 1;
        block = done ? following : block, coefficient = done ? 0 : coefficient, blocks += done;
    }
    using Byte = unsigned char;
    return {{Byte(bit - 8 * end), Byte(block), Byte(coefficient), restarted}, blocks, sound};
}

// Zeroes the coefficients of these blocks; `threads` share the work.
__device__ void clear(const Layout& layout, Range blocks, int thread, int threads) {
    const int end = 8 * min(blocks.end, layout.blocks);
    for (int i = 8 * blocks.begin + thread; i < end; i += threads)
        reinterpret_cast<uint4*>(layout.coefficients)[i] = {};
}

// `places` has the address of each file's coefficients.
extern "C" __global__ void __launch_bounds__(THREADS)
read_scan(const Picture* pictures, File* files, volatile unsigned long long* links,
          short* const* places) {
    __shared__ Layout shared_layout;
    __shared__ Scan scan;
    __shared__ State entries[THREADS];
    __shared__ int blocks_before;
    __shared__ unsigned char unzigzag[64];
    extern __shared__ Window windows[];
    Window& window = *windows;
    const int thread = threadIdx.x;
    const Job job = pictures[blockIdx.x].job;
    File& file = files[blockIdx.x];
    links += blockIdx.x * gridDim.y + blockIdx.y;
    if (!job.jpeg || blockIdx.y * STRIDE > job.length) return;

    if (thread == 0) read_header(job, shared_layout, scan);
    if (thread == LAST) shared_layout.coefficients = places[blockIdx.x];
    if (thread < 64) unzigzag[thread] = UNZIGZAG[thread];
    entries[thread] = {};
    __syncthreads();
    if (!scan.start) return;
    const Layout layout = shared_layout;
    if (thread == 0 && blockIdx.y == 0) file.layout = layout;
    build_tables(job, layout.components, scan);
    const int start = scan.start / 16 * 16 + blockIdx.y * STRIDE - LEAD_IN * PIECE;
    const Range bytes = fill(window, job.data, {scan.start, job.length}, start);

    // Returns its rounds, which are fewer than THREADS: each puts at least one more piece right.
    State entry = {0xFF};
    Reading guess = {};
    const auto settle = [&](bool taking_part) {
        for (int rounds = 0;; ++rounds) {
            const bool stale = taking_part && entries[thread] != entry;
            if (stale) entry = entries[thread];
            if (!__syncthreads_or(stale)) return rounds;
            if (stale) {
                guess = read_piece<true>(layout, scan, window, bytes, entry, 0, unzigzag);
                entries[thread + 1] = guess.state;
            }
            __syncthreads();
        }
    };
    const bool present = thread < LAST && start + thread * PIECE <= job.length;
    const bool own = present && thread >= LEAD_IN;
    settle(blockIdx.y ? present : own);

    if (thread == 0) {
        Link link = {{{}, 1}};
        if (blockIdx.y)
            while (!(link.bits = links[-1])) __nanosleep(50);
        __threadfence();
        entries[LEAD_IN] = link.told.state, blocks_before = link.told.blocks_and_one - 1;
    }
    __syncthreads();
    const int before = blocks_before;
    const int rounds = settle(own && before < layout.blocks);
    const Range blocks = line_up(own ? guess.blocks : 0);

    // A block is cleared by the window in which it starts. The next one may finish it.
    __shared__ int last_started;
    const int first_started = blockIdx.y ? before + 1 : 0;
    if (thread == LAST) {
        int after = min(before + blocks.end, layout.blocks);
        if (rounds && atomicAdd(&file.patience_spent, rounds) > PATIENCE)
            file.flawed = true, after = layout.blocks;
        clear(layout, {max(after, first_started), after + 1}, 0, 1);
        __threadfence();
        *links = Link{{entries[LAST], after + 1}}.bits;
        if (after == layout.blocks) file.finished = true;
        last_started = after;
    }
    __syncthreads();
    clear(layout, {first_started, last_started}, thread, THREADS);
    __syncthreads();

    if (own && !read_piece<false>(layout, scan, window, bytes, entry, before + blocks.begin,
                                  unzigzag).sound)
        file.flawed = true;
}
