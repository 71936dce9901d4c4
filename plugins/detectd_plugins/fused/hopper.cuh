// The PTX that convolution.cu needs, as functions.
#pragma once
#include <cuda_fp16.h>

// Eight channels of one pixel: what one thread moves at a time.
struct alignas(16) Chunk {
    __half2 pair[4];
};

__device__ inline unsigned shared_address(const void* pointer) {
    return unsigned(__cvta_generic_to_shared(pointer));
}

// Volatile, so that a prefetch stays where it is written.
__device__ inline uint4 prefetch(const uint4* source) {
    uint4 v;
    asm volatile("ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(source));
    return v;
}

// Not __ldg: the compiler could move that above await_inputs.
__device__ inline Chunk load(const __half* source, bool present = true) {
    const uint4 v = present ? *reinterpret_cast<const uint4*>(source) : uint4{};
    return reinterpret_cast<const Chunk&>(v);
}

// Starts a copy to shared memory, of zeros unless `present`.
template <int BYTES>
__device__ inline void copy_async(void* target, const void* source, bool present) {
    if (BYTES == 16)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                     :: "r"(shared_address(target)), "l"(source), "r"(present ? 16 : 0));
    else
        asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;"
                     :: "r"(shared_address(target)), "l"(source), "r"(present ? 8 : 0));
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Shows the tensor cores all that the block has written, but for the PENDING latest commits.
template <int PENDING>
__device__ inline void publish_copies() {
    asm volatile("cp.async.wait_group %0; fence.proxy.async.shared::cta;" ::"n"(PENDING)
                 : "memory");
    __syncthreads();
}

__device__ inline void sync_warpgroup(int group) {
    asm volatile("bar.sync %0, 128;" :: "r"(group + 1) : "memory");
}

// Stores four 8x8 accumulator tiles transposed. Lane i gives the address of row i.
__device__ inline void store_transposed(void* row, const float* sums) {
    unsigned packed[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
        reinterpret_cast<__half2&>(packed[i]) = __floats2half2_rn(sums[2 * i], sums[2 * i + 1]);
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 :: "r"(shared_address(row)), "r"(packed[0]), "r"(packed[1]), "r"(packed[2]),
                    "r"(packed[3]) : "memory");
}

// A tile's rows hold CHUNKS chunks, swizzled by their address so that columns miss bank conflicts.
template <int CHUNKS>
__device__ inline int swizzle(int chunk) { return chunk ^ chunk / 8 % CHUNKS; }

// Describes such a tile to the tensor cores, a pixel to a row. Adding n moves it n chunks.
template <int CHUNKS>
__device__ inline unsigned long long describe(const Chunk* first) {
    constexpr unsigned long long MODE = CHUNKS == 8   ? 1
                                        : CHUNKS == 4 ? 2
                                                      : 3,
                                 EIGHT_ROWS = 8 * CHUNKS;
    return shared_address(first) / sizeof(Chunk) | 1 << 16 | EIGHT_ROWS << 32 | MODE << 62;
}

// A kernel that is launched `early` starts while the one before it drains. It lets the next do the
// same, and must not touch a tensor before this call.
__device__ inline void await_inputs() {
    asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
}

#define SUMS_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define OPERANDS "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b)
#define FIRST_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define FIRST_32 FIRST_16 \
    ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define FIRST_64 FIRST_32 \
    ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
    ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

// d[64 filters][N pixels] += a[64 filters][16 channels] * b[16 channels][N pixels], in the widest
// instructions that fit.
template <int N, int CHUNKS>
__device__ inline void multiply_async(float* d, const uint4& a, unsigned long long b) {
    constexpr int WIDE = N >= 128 ? 128 : N >= 64 ? 64 : 32;
    if constexpr (WIDE == 128)
        asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {" FIRST_64
                     "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 0;"
                     : SUMS_16(0), SUMS_16(16), SUMS_16(32), SUMS_16(48) : OPERANDS);
    else if constexpr (WIDE == 64)
        asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" FIRST_32
                     "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 0;"
                     : SUMS_16(0), SUMS_16(16) : OPERANDS);
    else
        asm volatile("wgmma.mma_async.sync.aligned.m64n32k16.f32.f16.f16 {" FIRST_16
                     "}, {%16, %17, %18, %19}, %20, 1, 1, 1, 0;"
                     : SUMS_16(0) : OPERANDS);
    if constexpr (N > WIDE) multiply_async<N - WIDE, CHUNKS>(d + WIDE / 2, a, b + WIDE * CHUNKS);
}

// The empty statements keep the compiler from moving a use of the sums across the fences.
template <int N>
__device__ inline void pin(float (&sums)[N]) {
#pragma unroll
    for (float& sum : sums) asm volatile("" : "+f"(sum) :: "memory");
}

template <int N>
__device__ inline void begin_multiplies(float (&sums)[N]) {
    pin(sums);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

template <int N>
__device__ inline void finish_multiplies(float (&sums)[N]) {
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
    pin(sums);
}
