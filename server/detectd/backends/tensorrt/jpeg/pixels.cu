// Turns the coefficients that scan.cu stored into RGB, as libjpeg does to within rounding.
// In both kernels blockIdx.y is the file, and its blocks stride over the work.
#include "header.cuh"

constexpr int THREADS = 256;

__device__ void inverse_dct(const float (&in)[8], float (&out)[8]) {
    // cos(i pi / 16) / 2
    constexpr float HALF_COSINES[] = {0.5f,        0.49039264f, 0.46193977f,
                                      0.41573481f, 0.35355339f, 0.27778512f,
                                      0.19134172f, 0.09754516f, 0.f};
#pragma unroll
    for (int x = 0; x < 8; ++x) {
        out[x] = in[0] * HALF_COSINES[4];
#pragma unroll
        for (int u = 1; u < 8; ++u) {
            const int turn = (2 * x + 1) * u % 32, angle = turn > 16 ? 32 - turn : turn;
            out[x] += in[u] * (angle > 8 ? -HALF_COSINES[16 - angle] : HALF_COSINES[angle]);
        }
    }
}

__device__ unsigned to_byte(float value) {
    return __float2uint_rn(fminf(fmaxf(value, 0.f), 255.f));
}

// Eight threads take a block: a column each, and then a row. Its 64 samples go, row by row, where
// its first 32 coefficients were.
extern "C" __global__ void __launch_bounds__(THREADS) transform(const File* files) {
    __shared__ float quantizers[3][64], turning[THREADS / 8][8][8 + 1];
    const File& file = files[blockIdx.y];
    if (!file.sound) return;
    const int thread = threadIdx.x, line = thread % 8;
    if (thread < 64 * file.components)
        quantizers[thread / 64][UNZIGZAG[thread % 64]] =
            file.data[file.quantizers[thread / 64] + thread % 64];
    __syncthreads();

    for (int first = blockIdx.x * THREADS / 8; first < file.blocks;
         first += gridDim.x * THREADS / 8) {
        const int block = first + thread / 8;
        short* stored = file.coefficients + 64ll * min(block, file.blocks - 1);
        const float* quantizer = quantizers[file.component(block % file.mcu_blocks())] + 8 * line;
        struct alignas(16) Column { short values[8]; };
        const Column column = reinterpret_cast<const Column*>(stored)[line];
        float in[8], out[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) in[i] = column.values[i] * quantizer[i];
        inverse_dct(in, out);
#pragma unroll
        for (int i = 0; i < 8; ++i) turning[thread / 8][i][line] = out[i];
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 8; ++i) in[i] = turning[thread / 8][line][i];
        __syncwarp();
        inverse_dct(in, out);
        unsigned long long samples = 0;
#pragma unroll
        for (int i = 0; i < 8; ++i) samples |= (unsigned long long)to_byte(out[i] + 128) << 8 * i;
        if (block < file.blocks) reinterpret_cast<unsigned long long*>(stored)[line] = samples;
    }
}

// A warp takes a row of pixels. Halved chroma is three parts the nearest sample, and one the next.
extern "C" __global__ void __launch_bounds__(THREADS) colour(const File* files) {
    const File file = files[blockIdx.y];
    if (!file.sound) return;
    constexpr int BLOCK = 64 * sizeof(short);
    const int mcu = file.mcu_blocks() * BLOCK, halved_x = file.across - 1, halved_y = file.down - 1;
    const auto next = [](int at, int size, int halved) {
        return halved ? min(max(at / 2 + (at % 2 ? 1 : -1), 0), (size - 1) / 2) : at;
    };
    const auto row = [&](int mcu_row, int block, int y) {
        const long long offset =
            (long long)mcu_row * file.columns * mcu + block * BLOCK + y % 8 * 8;
        return reinterpret_cast<const unsigned char*>(file.coefficients) + offset;
    };

    for (int y = (blockIdx.x * THREADS + threadIdx.x) / 32; y < file.height;
         y += gridDim.x * THREADS / 32) {
        const int near_y = y >> halved_y, far_y = next(y, file.height, halved_y);
        const unsigned char* luma = row(near_y / 8, (y / 8 & halved_y) * file.across, y);
        const unsigned char* near = row(near_y / 8, file.across * file.down, near_y);
        const unsigned char* far = row(far_y / 8, file.across * file.down, far_y);
        for (int x = threadIdx.x % 32; x < file.width; x += 32) {
            const int near_x = x >> halved_x, far_x = next(x, file.width, halved_x);
            const int a = near_x / 8 * mcu + near_x % 8, b = far_x / 8 * mcu + far_x % 8;
            const auto chroma = [&](int block) {
                if (file.components == 1) return 0;
                return (9 * near[block + a] + 3 * (near[block + b] + far[block + a]) +
                        far[block + b] + 8) /
                           16 -
                       128;
            };
            const float gray = luma[near_x / 8 * mcu + (x / 8 & halved_x) * BLOCK + x % 8];
            const float blue = chroma(0), red = chroma(BLOCK);
            unsigned char* rgb = file.rgb + 3 * ((long long)y * file.width + x);
            rgb[0] = to_byte(gray + 1.402f * red);
            rgb[1] = to_byte(gray - 0.344136f * blue - 0.714136f * red);
            rgb[2] = to_byte(gray + 1.772f * blue);
        }
    }
}
