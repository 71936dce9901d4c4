// Tells whether a baseline JPEG's scan holds every block of its picture, in sound Huffman codes.
//
// The hardware decoder stops where the data does, reports success, and hands over the rest of an
// earlier picture from memory that we cannot clear. Only reading the whole scan finds such a file.
//
// One block takes one file, a window of it at a time, and each thread a piece of the window. A
// thread cannot know where in a symbol its piece begins. It guesses, and as Huffman codes fall into
// step by themselves, it mostly ends right. Threads read again from their neighbour's ending until
// no ending changes.

constexpr int THREADS = 512;
constexpr int PIECE = 132;              // bytes; an odd number of words, against bank conflicts
constexpr int WINDOW = THREADS * PIECE;
constexpr int MARGIN = 32;              // bytes that the first and last piece read outside it
constexpr int PATIENCE = 256;           // rounds for a file, and an eighth more for each window
constexpr int QUICK_BITS = 10;          // codes up to this long take one lookup
constexpr int MOST_BLOCKS = 10;         // in an MCU
enum Marker { SOF0 = 0xC0, SOF1, DHT = 0xC4, RST0 = 0xD0, SOS = 0xDA, DRI = 0xDD };

struct File {  // FILE in scan_check.py
    const unsigned char* data;  // 4-byte aligned
    int length;
    int whole;  // the verdict
};

// What a code does: the bits it takes with its value, and the coefficients that it covers.
struct alignas(2) Step {
    unsigned char bits, coefficients;
};
constexpr int END_OF_BLOCK = 64, ILLEGAL = 128;  // as `coefficients`

struct Table {
    unsigned limits[16];          // one past the last code of each length, as its first 16 bits
    int offsets[16];              // from a code of each length to its symbol's index
    unsigned char symbols[256];
    Step quick[1 << QUICK_BITS];  // no bits for longer codes

    __device__ Step search(unsigned bits, bool ac, int shortest, int longest) const {
        int length = shortest;
#pragma unroll
        for (int i = shortest; i <= longest; ++i) length += bits >= limits[i - 1];
        if (length > longest) return {longest == 16 ? (unsigned char)16 : (unsigned char)0, ILLEGAL};
        const int symbol = symbols[offsets[length - 1] + (bits >> 16 - length) & 255];
        const int run = symbol >> 4, size = symbol & 15;
        const bool legal = ac ? size <= 10 && (size || run % 15 == 0) : symbol <= 11;
        const int coefficients = !legal ? ILLEGAL : ac && !symbol ? END_OF_BLOCK : run + 1;
        return {(unsigned char)(length + size), (unsigned char)coefficients};
    }

    __device__ Step lookup(unsigned bits, bool ac) const {
        const Step step = quick[bits >> 16 - QUICK_BITS];
        return step.bits ? step : search(bits, ac, QUICK_BITS + 1, 16);
    }
};

struct Scan {
    int start;                     // of the entropy-coded bytes; 0 if the header is no good
    int blocks, interval;          // in the picture, and between restart markers
    int components, mcu_blocks;
    unsigned order;                // the component of each block of an MCU, two bits each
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
    scan.components = components, scan.mcu_blocks = scan.order = 0;
    for (int c = 0; c < components; ++c) {
        const int sampling = components == 1 ? 0x11 : byte(frame + 7 + 3 * c);
        const int tables = byte(at + 6 + 2 * c), blocks = (sampling >> 4) * (sampling & 15);
        scan.sources[c][0] = defined[0][tables >> 4 & 3], scan.sources[c][1] = defined[1][tables & 3];
        if (byte(at + 5 + 2 * c) != byte(frame + 6 + 3 * c) || !scan.sources[c][0] ||
            !scan.sources[c][1] || !blocks || scan.mcu_blocks + blocks > MOST_BLOCKS) return;
        for (int i = 0; i < blocks; ++i) scan.order |= c << 2 * scan.mcu_blocks++;
        across = max(across, sampling >> 4), down = max(down, sampling & 15);
    }
    const int columns = (word(frame + 3) + 8 * across - 1) / (8 * across);
    scan.blocks = columns * ((word(frame + 1) + 8 * down - 1) / (8 * down)) * scan.mcu_blocks;
    scan.interval = restart * scan.mcu_blocks;
    if (components) scan.start = at + 2 + word(at + 2);
}

__device__ void build_tables(const File& file, Scan& scan) {
    const int tables = 2 * scan.components, thread = threadIdx.x;
    for (int t = 0; t < tables; ++t) {
        Table& table = scan.tables[t / 2][t % 2];
        const auto byte = [&](int at) { return file.data[min(scan.sources[t / 2][t % 2] + at, file.length - 1)]; };
        if (thread < 256) table.symbols[thread] = byte(16 + thread);
        if (thread != 256 + 32 * t) continue;
        for (int i = 0, code = 0, index = 0; i < 16; ++i, code *= 2) {
            table.offsets[i] = index - code;
            index += byte(i), code += byte(i);
            table.limits[i] = code << 15 - i;
        }
    }
    __syncthreads();
    for (int i = thread; i < tables << QUICK_BITS; i += THREADS) {
        const int t = i >> QUICK_BITS, bits = i % (1 << QUICK_BITS);
        Table& table = scan.tables[t / 2][t % 2];
        table.quick[bits] = table.search(bits << 16 - QUICK_BITS, t % 2, 1, QUICK_BITS);
    }
}

// The bits of a piece, without the zeros that are stuffed after 0xFF. It halts at a marker.
struct Reader {
    const unsigned* window;
    int at, end, length;          // bytes of the window: the next, the piece's end, the file's
    unsigned long long bits = 0;  // from the top
    int held = 0, beyond = 0;     // how many there are, and how many were taken from past the end
    int marker = 0;

    __device__ int byte(int index) const {
        return index < length ? reinterpret_cast<const unsigned char*>(window)[index] : 0xFF;
    }

    __device__ void fill() {
        if (held >= 32) return;
        const unsigned word = __byte_perm(window[at / 4], window[at / 4 + 1], 0x0123 + at % 4 * 0x1111);
        const bool has_ff = (~word - 0x01010101) & word & 0x80808080;
        if (!has_ff && at + 4 <= length) {
            bits |= (unsigned long long)word << 32 - held;
            held += 32, at += 4, beyond += 8 * min(max(at - end, 0), 4);
        }
        while (held < 32 && !marker) {
            const unsigned long long next = byte(at);
            if (next == 0xFF && (marker = byte(at + 1))) return;
            bits |= next << 56 - held;
            held += 8, beyond += at >= end ? 8 : 0, at += next == 0xFF ? 2 : 1;
        }
    }

    __device__ void drop(int count) { bits <<= count, held -= count; }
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
    bool sound;  // a guess calls every marker unsound, since it cannot tell where one is due
};

template <bool GUESSING>
__device__ Reading read_piece(const Scan& scan, Reader reader, State entry, int blocks) {
    const int order = scan.order, mcu_blocks = scan.mcu_blocks, interval = scan.interval;
    int block = entry.block, coefficient = entry.coefficient;
    bool restarted = entry.restarted, sound = true;
    reader.fill();
    reader.drop(min(int(entry.skip), reader.held));
    while ((reader.at < reader.end || reader.held > reader.beyond) && (GUESSING || blocks < scan.blocks)) {
        reader.fill();
        const bool ac = coefficient > 0, between_mcus = !ac && block == 0;
        const Step step = scan.tables[order >> 2 * block & 3][ac].lookup(reader.bits >> 48, ac);
        if (step.bits > reader.held) {  // what is left before a marker can only be padding
            sound &= between_mcus && reader.held < 8;
            reader.drop(reader.held), block = coefficient = 0;
            if (reader.at >= reader.end) break;
            sound &= !GUESSING && interval && !restarted && reader.marker == RST0 + (blocks / interval + 7) % 8;
            reader.at += 2, reader.marker = 0, restarted = true;
            continue;
        }
        if (!GUESSING && between_mcus) sound &= restarted == (interval && blocks && blocks % interval == 0);
        reader.drop(step.bits), restarted = false, coefficient += step.coefficients;
        sound &= coefficient <= 64 || step.coefficients == END_OF_BLOCK;
        if (coefficient >= 64) coefficient = 0, block = block + 1 < mcu_blocks ? block + 1 : 0, ++blocks;
    }
    using Byte = unsigned char;
    return {{Byte(reader.beyond - reader.held), Byte(block), Byte(coefficient), restarted}, blocks, sound};
}

extern __shared__ unsigned window[];  // WINDOW + MARGIN bytes

extern "C" __global__ void __launch_bounds__(THREADS) scan_check(File* files) {
    __shared__ Scan scan;
    __shared__ State entries[THREADS + 1];
    __shared__ int counts[THREADS];
    const File file = files[blockIdx.x];
    const int thread = threadIdx.x;
    if (thread == 0) read_header(file, scan), files[blockIdx.x].whole = false;
    __syncthreads();
    if (!scan.start) return;
    build_tables(file, scan);

    State carried = {};
    int finished = 0, patience = PATIENCE;
    for (int start = scan.start; finished < scan.blocks; start += WINDOW, patience += PATIENCE / 8) {
        if (start >= file.length) return;
        const int base = (start - 1) / 4 * 4, length = file.length - base;
#pragma unroll 8
        for (int i = thread; 4 * i < min(WINDOW + MARGIN, length); i += THREADS)
            window[i] = reinterpret_cast<const unsigned*>(file.data + base)[i];
        State entry = entries[thread] = thread ? State{} : carried;
        __syncthreads();

        const int begin = min(start - base + thread * PIECE, length);
        Reader reader{window, begin, min(begin + PIECE, length), length};
        // A byte after 0xFF goes with it.
        reader.at += base + begin > scan.start && reader.byte(begin - 1) == 0xFF;
        Reading reading;
        for (bool stale = true; __syncthreads_or(stale);) {
            if (--patience < 0) return;  // the CPU will decide
            if (stale) reading = read_piece<true>(scan, reader, entry, 0), entries[thread + 1] = reading.state;
            __syncthreads();
            stale = entries[thread] != entry && begin < length;
            entry = entries[thread];
        }

        counts[thread] = reading.blocks;
        for (int step = 1; step < THREADS; step *= 2) {  // to their running sums
            __syncthreads();
            const int earlier = thread >= step ? counts[thread - step] : 0;
            __syncthreads();
            counts[thread] += earlier;
        }
        const int before = finished + counts[thread] - reading.blocks;
        if (scan.interval || !reading.sound) reading = read_piece<false>(scan, reader, entry, before);
        if (__syncthreads_or(!reading.sound)) return;
        carried = entries[THREADS], finished += counts[THREADS - 1];
    }
    files[blockIdx.x].whole = true;
}
