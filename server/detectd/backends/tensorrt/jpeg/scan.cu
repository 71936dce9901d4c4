// Reads a baseline JPEG's scan: stores its blocks' coefficients, and tells whether it holds every
// block of the picture in sound Huffman codes.
//
// blockIdx.x is the file, blockIdx.y a window of it, and each thread takes a piece of the window.
// A thread cannot know where in a symbol its piece begins. It guesses, and as Huffman codes fall
// into step by themselves, it mostly ends right. Threads read again from their neighbour's ending
// until no ending changes. A window starts LEAD_IN pieces early, so that it has nearly always
// fallen into step by the time that the window before it tells where it ended.
#include "tables.cuh"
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

template <bool GUESSING>
__device__ Reading read_piece(const Layout& layout, const Tables& tables, const Window& window,
                              Range bytes, State entry, int blocks, const unsigned char* unzigzag) {
    const int last_block = layout.mcu_blocks() - 1, interval = layout.interval, end = 8 * bytes.end;
    int bit = 8 * bytes.begin + entry.skip, block = entry.block, coefficient = entry.coefficient;
    bool restarted = entry.restarted, sound = true;
    // The number of blocks at which the next restart marker must come.
    const int begun = blocks + (coefficient || restarted || !blocks);
    int due = GUESSING || !interval ? layout.blocks : ((begun - 1) / interval + 1) * interval;

    const auto unfinished = [&] { return GUESSING || blocks < layout.blocks; };
    const auto take = [&](Step step, unsigned bits) {
        const bool first = coefficient == 0;
        bit += step.bits(), coefficient += step.coefficients();
        if (!GUESSING) {
            sound &= coefficient <= 64 | step.coefficients() == Step::END_OF_BLOCK;
            const int range = 1 << step.value_bits(), value = bits >> 32 - step.bits() & range - 1;
            const int index =
                first ? 64 * layout.blocks + blocks : 64 * blocks + unzigzag[coefficient - 1 & 63];
            if (first | range > 1)
                layout.coefficients[index] = 2 * value < range ? value - range + 1 : value;
        }
        if (coefficient >= 64) block = block == last_block ? 0 : block + 1, coefficient = 0, ++blocks;
    };

    while (bit < end && unfinished()) {
        const int marker = window.next_marker(bit / 8, bytes.end + 4);
        const bool ac = coefficient > 0;
        Step step = tables.whole[layout.component(block)][ac].search(window.bits(bit) >> 16, ac);
        restarted = bit + step.bits() > marker;
        if (restarted) {  // what is left before the marker can only be padding
            if (!GUESSING)
                sound &= blocks == due && coefficient == 0 && marker - bit < 8 &&
                         window.byte(marker / 8) == RST0 + (blocks / interval + 7) % 8;
            bit = marker + 8, block = coefficient = 0, due += interval;
            continue;
        }
        take(step, window.bits(bit));

        // The time goes here. Each symbol waits for the one before, so this has no branch but its
        // own, and leaves markers and odd codes to the loop around it.
        const int clear_until = min(end, marker - 31);
        for (unsigned bits = window.bits(bit); step.bits() && bit < clear_until && unfinished();) {
            const unsigned next = window.bits(bit + 32);
            // A guess needs no values, so it joins symbols where neither block nor piece can end.
            const bool joined = GUESSING && coefficient < 32 && bit <= end - Lookup::SHORT;
            const Kind kind = coefficient == 0 ? DC : joined ? JOINED_AC : AC;
            take(step = tables.quick[layout.component(block)][kind](bits), bits);
            bits = __funnelshift_l(next, bits, step.packed);
        }
    }
    sound &= blocks + (coefficient > 0) <= due || !interval;
    using Byte = unsigned char;
    return {{Byte(bit - end), Byte(block), Byte(coefficient), restarted}, blocks, sound};
}

// Finds the file room for its coefficients. `taken` counts the blocks that the batch has so far.
__device__ bool allocate(File& file, const Layout& layout, short* room, unsigned* taken) {
    constexpr unsigned BLOCKS = ROOM / BLOCK_BYTES, ALIGNED = 64;
    const unsigned wanted = (layout.blocks + ALIGNED - 1) / ALIGNED * ALIGNED;
    const unsigned first = wanted <= BLOCKS ? atomicAdd(taken, wanted) : BLOCKS;
    file.layout = layout;
    file.layout.coefficients = room + size_t(first) * BLOCK_BYTES / sizeof(short);
    return first + wanted <= BLOCKS;
}

// Zeroes the coefficients of these blocks; `threads` share the work.
__device__ void clear(const Layout& layout, Range blocks, int thread, int threads) {
    const int end = 8 * min(blocks.end, layout.blocks);
    for (int i = 8 * blocks.begin + thread; i < end; i += threads)
        reinterpret_cast<uint4*>(layout.coefficients)[i] = {};
}

// `files`, `links` and `taken` start as zeros.
extern "C" __global__ void __launch_bounds__(THREADS)
read_scan(const Picture* pictures, File* files, volatile unsigned long long* links, unsigned* taken,
          short* room) {
    __shared__ Layout shared_layout;
    __shared__ Scan scan;
    __shared__ Tables tables;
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

    if (thread == 0) {
        read_header(job, shared_layout, scan);
        if (scan.start && blockIdx.y == 0 && !allocate(file, shared_layout, room, taken))
            file.flawed = true, *links = Link{{{}, shared_layout.blocks + 1}}.bits, scan.start = 0;
    }
    if (thread < 64) unzigzag[thread] = UNZIGZAG[thread];
    entries[thread] = {};
    __syncthreads();
    if (!scan.start) return;
    Layout layout = shared_layout;
    build_tables(job, scan, layout.components, tables);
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
                guess = read_piece<true>(layout, tables, window, bytes, entry, 0, unzigzag);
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
        shared_layout.coefficients = file.layout.coefficients;
    }
    __syncthreads();
    layout.coefficients = shared_layout.coefficients;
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

    if (own && !read_piece<false>(layout, tables, window, bytes, entry, before + blocks.begin,
                                  unzigzag).sound)
        file.flawed = true;
}
