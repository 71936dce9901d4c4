// Tells whether a baseline JPEG's scan holds every block of its picture, in sound Huffman codes.
//
// The hardware decoder stops where the data does, reports success, and hands over the rest of an
// earlier picture from memory that we cannot clear. Only reading the whole scan finds such a file.
//
// One block takes one file, and each thread a piece of its scan. A thread cannot know where in a
// symbol its piece begins. It guesses, and as Huffman codes fall into step by themselves, it
// mostly ends right. Threads read again from their neighbour's ending until no ending changes.

constexpr int THREADS = 256;
constexpr int LEAST_PIECE = 128;    // bytes
constexpr int PATIENCE = 32 << 10;  // bytes to fall into step in; past that, the CPU decides
constexpr int QUICK_BITS = 10;      // codes up to this long take one lookup
constexpr int MOST_BLOCKS = 10;     // in an MCU
enum Marker { SOF0 = 0xC0, SOF1, DHT = 0xC4, RST0 = 0xD0, SOS = 0xDA, DRI = 0xDD };

struct File {  // FILE in scan_check.py
    const unsigned char* data;  // 8-byte aligned
    int length;
    int whole;  // the verdict
};

// A code's length above its symbol. What is no code reads as 16 bits of a symbol that cannot be.
constexpr unsigned NO_CODE = 16 << 8 | 0xFF;

struct Table {
    unsigned char counts[16], symbols[256];  // as in the DHT segment
    unsigned short quick[1 << QUICK_BITS];   // 0 for longer codes

    __device__ unsigned search(unsigned bits, int longest) const {
        for (int length = 1, first = 0, index = 0; length <= longest; ++length) {
            const unsigned rank = (bits >> 16 - length) - first, count = counts[length - 1];
            if (rank < count) return length << 8 | symbols[index + rank & 255];
            index += count, first = (first + count) * 2;
        }
        return longest == 16 ? NO_CODE : 0;
    }

    __device__ unsigned lookup(unsigned bits) const {
        const unsigned code = quick[bits >> 16 - QUICK_BITS];
        return code ? code : search(bits, 16);
    }
};

struct Scan {
    int start;                     // of the entropy-coded bytes; 0 if the header is no good
    int blocks, interval;          // in the picture, and between restart markers
    int mcu_blocks;
    int component[MOST_BLOCKS];    // of each block of an MCU
    int sources[3][2];             // where each component's DC and AC tables are defined
    Table tables[3][2];
};

__device__ void read_header(const File& file, Scan& scan) {
    const auto byte = [&](int at) { return at < file.length ? file.data[at] : 0; };
    const auto word = [&](int at) { return byte(at) << 8 | byte(at + 1); };
    int defined[2][4] = {}, frame = 0, restart = 0, at = 2;
    scan.start = 0;
    for (; byte(at) == 0xFF && byte(at + 1) != SOS; at += 2 + word(at + 2)) {
        const int marker = byte(at + 1), end = at + 2 + word(at + 2);
        if (marker == SOF0 || marker == SOF1) frame = at + 4;
        if (marker == DRI) restart = word(at + 4);
        for (int table = at + 4; marker == DHT && table < end;) {
            defined[byte(table) >> 4 & 1][byte(table) & 3] = table + 1;
            int symbols = 0, room = 1;  // the codes of each length that are still free
            for (int i = 1; i <= 16; ++i) symbols += byte(table + i), room = 2 * room - byte(table + i);
            if (room < 1 || symbols > 256) return;
            table += 17 + symbols;
        }
    }
    const int components = byte(at + 4);
    if (byte(at) != 0xFF || !frame || components > 3 || components != byte(frame + 5)) return;

    int across = 1, down = 1;
    scan.mcu_blocks = 0;
    for (int c = 0; c < components; ++c) {
        const int sampling = components == 1 ? 0x11 : byte(frame + 7 + 3 * c);
        const int tables = byte(at + 6 + 2 * c), blocks = (sampling >> 4) * (sampling & 15);
        scan.sources[c][0] = defined[0][tables >> 4 & 3], scan.sources[c][1] = defined[1][tables & 3];
        if (byte(at + 5 + 2 * c) != byte(frame + 6 + 3 * c) || !scan.sources[c][0] ||
            !scan.sources[c][1] || !blocks || scan.mcu_blocks + blocks > MOST_BLOCKS) return;
        for (int i = 0; i < blocks; ++i) scan.component[scan.mcu_blocks++] = c;
        across = max(across, sampling >> 4), down = max(down, sampling & 15);
    }
    const int columns = (word(frame + 3) + 8 * across - 1) / (8 * across);
    scan.blocks = columns * ((word(frame + 1) + 8 * down - 1) / (8 * down)) * scan.mcu_blocks;
    scan.interval = restart * scan.mcu_blocks;
    if (components) scan.start = at + 2 + word(at + 2);
}

__device__ void build_tables(const File& file, Scan& scan) {
    const int tables = 2 * (scan.component[scan.mcu_blocks - 1] + 1);
    for (int t = 0; t < tables; ++t) {
        Table& table = scan.tables[t / 2][t % 2];
        const int source = scan.sources[t / 2][t % 2] + threadIdx.x, last = file.length - 1;
        if (threadIdx.x < 16) table.counts[threadIdx.x] = file.data[min(source, last)];
        table.symbols[threadIdx.x] = file.data[min(source + 16, last)];
    }
    __syncthreads();
    for (int i = threadIdx.x; i < tables << QUICK_BITS; i += THREADS) {
        const int t = i >> QUICK_BITS, bits = i % (1 << QUICK_BITS);
        Table& table = scan.tables[t / 2][t % 2];
        table.quick[bits] = table.search(bits << 16 - QUICK_BITS, QUICK_BITS);
    }
    __syncthreads();
}

// The bits of a piece, without the zeros that are stuffed after 0xFF. It halts at a marker.
struct Reader {
    const File file;
    int at, end;
    int held = 0, beyond = 0;  // bits in `bits`, and how many were taken from past the end
    int marker = 0;
    int cached = -1;
    unsigned long long bits = 0, cache = 0;

    __device__ int byte(int index) {
        if (index >= file.length) return 0xFF;
        if (index / 8 != cached) cache = reinterpret_cast<const unsigned long long*>(file.data)[cached = index / 8];
        return cache >> index % 8 * 8 & 0xFF;
    }

    __device__ void fill() {
        while (held < 32 && !marker) {
            const int next = byte(at);
            if (next == 0xFF && (marker = byte(at + 1))) return;
            bits = bits << 8 | next, held += 8, beyond += at >= end ? 8 : 0;
            at += next == 0xFF ? 2 : 1;
        }
    }

    __device__ unsigned peek() const { return (bits << 16 | 0xFFFF) >> held & 0xFFFF; }
};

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
    bool sound;  // means nothing while guessing
};

template <bool GUESSING>
__device__ Reading read_piece(const Scan& scan, Reader reader, State entry, int blocks) {
    int block = entry.block, coefficient = entry.coefficient;
    bool restarted = entry.restarted, sound = true;
    reader.fill();
    reader.held -= min(int(entry.skip), reader.held);
    while ((reader.at < reader.end || reader.held > reader.beyond) && (GUESSING || blocks < scan.blocks)) {
        reader.fill();
        const bool ac = coefficient > 0, between_mcus = !ac && block == 0;
        const unsigned code = scan.tables[scan.component[block]][ac].lookup(reader.peek());
        const int run = code >> 4 & 15, size = code & 15, length = (code >> 8) + size;
        if (length > reader.held) {  // what is left before a marker can only be padding
            sound &= between_mcus && reader.held < 8;
            reader.held = block = coefficient = 0;
            if (reader.at >= reader.end) break;
            sound &= !GUESSING && scan.interval && !restarted &&
                     reader.marker == RST0 + (blocks / scan.interval + 7) % 8;
            reader.at += 2, reader.marker = 0, restarted = true;
            continue;
        }
        if (!GUESSING && between_mcus)
            sound &= restarted == (scan.interval && blocks && blocks % scan.interval == 0);
        reader.held -= length, restarted = false;
        const bool end_of_block = ac && size == 0 && run != 15;
        coefficient = !ac ? 1 : end_of_block ? 64 : coefficient + run + 1;
        sound &= coefficient <= 64 && (ac ? size <= 10 && !(end_of_block && run) : size <= 11 && !run);
        if (coefficient >= 64) coefficient = 0, block = block + 1 < scan.mcu_blocks ? block + 1 : 0, ++blocks;
    }
    using Byte = unsigned char;
    return {{Byte(reader.beyond - reader.held), Byte(block), Byte(coefficient), restarted}, blocks, sound};
}

extern "C" __global__ void __launch_bounds__(THREADS) scan_check(File* files) {
    __shared__ Scan scan;
    __shared__ State entries[THREADS + 1];
    __shared__ int counts[THREADS];
    const File file = files[blockIdx.x];
    const int thread = threadIdx.x;
    if (thread == 0) read_header(file, scan), files[blockIdx.x].whole = false;
    __syncthreads();
    if (!scan.start || scan.start >= file.length) return;
    build_tables(file, scan);

    const int piece = max(LEAST_PIECE, (file.length - scan.start + THREADS - 1) / THREADS);
    const int begin = min(scan.start + thread * piece, file.length);
    const bool stuffed = thread && file.data[begin - 1] == 0xFF;  // the byte is its neighbour's
    const Reader reader{file, begin + stuffed, min(begin + piece, file.length)};

    State entry = entries[thread] = {};
    bool stale = true;
    for (int round = 0; __syncthreads_or(stale); ++round) {
        if (round > 4 + PATIENCE / piece) return;
        if (stale) {
            const Reading guess = read_piece<true>(scan, reader, entry, 0);
            entries[thread + 1] = guess.state, counts[thread] = guess.blocks;
        }
        __syncthreads();
        stale = entries[thread] != entry && begin < file.length;
        entry = entries[thread];
    }

    int before = 0;
    for (int i = 0; i < thread; ++i) before += counts[i];
    const Reading reading = read_piece<false>(scan, reader, entry, before);
    const bool faulty = __syncthreads_or(!reading.sound);
    if (!faulty && reading.blocks >= scan.blocks) files[blockIdx.x].whole = true;
}
