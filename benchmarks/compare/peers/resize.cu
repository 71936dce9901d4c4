// Packed RGB images of any size, stretched bilinearly to normalised planar BGR in FP16.
// One thread makes one pixel; blockIdx.y is the image. Macros: WIDTH, HEIGHT, MEAN, SCALE.
#include <cuda_fp16.h>

struct Image {  // IMAGE_ROW in gpu.py
    const unsigned char* pixels;  // null in a batch's padding
    int width, height, pitch;
};

extern "C" __global__ void resize(const Image* __restrict__ images, __half* __restrict__ batch) {
    const Image image = images[blockIdx.y];
    const int at = blockIdx.x * blockDim.x + threadIdx.x;
    if (at >= WIDTH * HEIGHT || !image.pixels) return;

    const float x = fmaxf((at % WIDTH + 0.5f) * image.width / WIDTH - 0.5f, 0.f);
    const float y = fmaxf((at / WIDTH + 0.5f) * image.height / HEIGHT - 0.5f, 0.f);
    const float across = x - int(x), down = y - int(y);
    const unsigned char* corner = image.pixels + int(y) * image.pitch + int(x) * 3;
    const int right = int(x) + 1 < image.width ? 3 : 0;
    const int below = int(y) + 1 < image.height ? image.pitch : 0;

    constexpr float mean[] = {MEAN}, scale[] = {SCALE};
#pragma unroll
    for (int plane = 0; plane < 3; ++plane) {
        const unsigned char* p = corner + 2 - plane;
        const float upper = p[0] + (p[right] - p[0]) * across;
        const float lower = p[below] + (p[below + right] - p[below]) * across;
        const float value = upper + (lower - upper) * down;
        batch[(blockIdx.y * 3 + plane) * WIDTH * HEIGHT + at] = (value - mean[plane]) * scale[plane];
    }
}
