// nvcc -ptx -arch=sm_100a fenced.cu
#include <cuda/ptx>
using namespace cuda::ptx;
// A 128x16x16 product with every fence that the manual asks for, which Triton leaves out.
// A is in tensor memory; B is in shared memory with no swizzle. The descriptors are written by hand.
extern "C" __global__ void fenced(const uint32_t* a, const uint4* b, uint32_t* c) {
  __shared__ uint4 tile[2][16];
  __shared__ uint64_t done;
  __shared__ uint32_t base;
  uint32_t t = threadIdx.x, row[8], result[16];
  auto sync = [] { tcgen05_fence_before_thread_sync(), __syncthreads(), tcgen05_fence_after_thread_sync(); };
  if (t < 32) {
    tcgen05_alloc(cta_group_1, &base, 32), tcgen05_relinquish_alloc_permit(cta_group_1);
    tile[t % 2][t / 2] = b[t];
    if (t == 0) mbarrier_init(&done, 1);
    fence_proxy_async(space_shared);
  }
  sync();
  uint32_t mine = base + (t / 32 * 32 << 16);
  for (int i = 0; i < 8; ++i) row[i] = a[t * 8 + i];
  tcgen05_st_32x32b(mine + 16, row), tcgen05_wait_st();
  sync();
  if (t == 0) {
    uint64_t matrix = (__cvta_generic_to_shared(tile) >> 4 & 0x3FFF) | 16 << 16 | 8ull << 32 | 1ull << 46;
    tcgen05_mma_tmem_a(kind_f16, cta_group_1, base, base + 16, matrix, 1 << 4 | 2 << 17 | 8 << 24, false);
    tcgen05_commit(cta_group_1, &done);
  }
  while (!mbarrier_try_wait_parity(&done, 0)) {}
  __syncwarp(), tcgen05_fence_after_thread_sync();
  tcgen05_ld_32x32b(result, mine), tcgen05_wait_ld();
  for (int i = 0; i < 16; ++i) c[t * 16 + i] = result[i];
  sync();
  if (t < 32) tcgen05_dealloc(cta_group_1, base, 32);
}
