// Turns RGB pictures of any size and EXIF orientation into the network's input: upright,
// resized bilinearly as OpenCV does it, placed on the canvas and normalised.
//
// One thread makes one pixel of the input, all channels; blockIdx.y is the picture.
// Macros: ELEMENT, WIDTH, HEIGHT, CHANNELS, SWAP (the network wants BGR), CHANNELS_LAST, and
// MEAN_c and SCALE_c for each channel c.
#include <cuda_fp16.h>

struct Picture {  // PICTURE in preprocess.py
    const unsigned char* pixels;
    int width, height, pitch;  // as stored
    int orientation;
    int left, top, placed_width, placed_height;
    float threshold;
};

struct Taps {
    int near, far;  // in bytes
    float weight;   // of `far`
};

// The two stored samples that an upright position falls between, along one axis.
__device__ Taps taps(int position, int placed, int stored, int stride, bool reversed) {
    const float exact = fmaxf((position + 0.5f) * (float(stored) / placed) - 0.5f, 0.f);
    const int near = min(int(exact), stored - 1), far = min(near + 1, stored - 1);
    return {(reversed ? stored - 1 - near : near) * stride,
            (reversed ? stored - 1 - far : far) * stride, exact - near};
}

__device__ float mix(float a, float b, float weight) { return a + (b - a) * weight; }

__device__ void sample(const Picture& p, int x, int y, float (&rgb)[3]) {
    // Sets of orientations, a bit each: which stored axes run backwards.
    constexpr int COLUMNS_REVERSED = 1 << 2 | 1 << 3 | 1 << 7 | 1 << 8;
    constexpr int ROWS_REVERSED = 1 << 3 | 1 << 4 | 1 << 6 | 1 << 7;
    const bool turned = p.orientation >= 5;
    const Taps column = taps(turned ? y : x, turned ? p.placed_height : p.placed_width, p.width, 3,
                             COLUMNS_REVERSED >> p.orientation & 1);
    const Taps row = taps(turned ? x : y, turned ? p.placed_width : p.placed_height, p.height,
                          p.pitch, ROWS_REVERSED >> p.orientation & 1);
#pragma unroll
    for (int c = 0; c < 3; ++c) {
        const unsigned char *near = p.pixels + row.near + c, *far = p.pixels + row.far + c;
        rgb[c] = rintf(mix(mix(__ldg(near + column.near), __ldg(near + column.far), column.weight),
                           mix(__ldg(far + column.near), __ldg(far + column.far), column.weight),
                           row.weight));
    }
}

extern "C" __global__ void preprocess(const Picture* __restrict__ pictures, int count,
                                      ELEMENT* input, float* thresholds, float* extents) {
    const int n = blockIdx.y, pixel = blockIdx.x * blockDim.x + threadIdx.x;
    if (pixel >= WIDTH * HEIGHT) return;
    if (n >= count) {  // padding of the batch: no score passes this threshold
        if (pixel == 0) thresholds[n] = 1.f;
        return;
    }
    const Picture p = pictures[n];
    if (pixel == 0) {
        thresholds[n] = p.threshold;
        if (extents) extents[2 * n] = p.placed_width, extents[2 * n + 1] = p.placed_height;
    }

    struct alignas(4 * sizeof(ELEMENT)) { ELEMENT channel[4]; } out = {};
    const int x = pixel % WIDTH - p.left, y = pixel / WIDTH - p.top;
    if (x >= 0 && x < p.placed_width && y >= 0 && y < p.placed_height) {
        float rgb[3];
        sample(p, x, y, rgb);
        if (CHANNELS == 1) rgb[0] = rintf(0.299f * rgb[0] + 0.587f * rgb[1] + 0.114f * rgb[2]);
        constexpr float mean[] = {MEAN_0, MEAN_1, MEAN_2}, scale[] = {SCALE_0, SCALE_1, SCALE_2};
#pragma unroll
        for (int c = 0; c < CHANNELS; ++c)
            out.channel[c] = ELEMENT((rgb[SWAP ? 2 - c : c] - mean[c]) * scale[c]);
    }

    if (CHANNELS_LAST) {
        reinterpret_cast<decltype(out)*>(input)[size_t(n) * WIDTH * HEIGHT + pixel] = out;
    } else {
#pragma unroll
        for (int c = 0; c < CHANNELS; ++c)
            input[(size_t(n) * CHANNELS + c) * WIDTH * HEIGHT + pixel] = out.channel[c];
    }
}
