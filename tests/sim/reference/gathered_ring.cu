// nvcc -ptx -arch=sm_90a gathered_ring.cu
// A ring of two slots. The producer warpgroup gathers rows of A with cp.async and fetches B with
// TMA, and both signal one mbarrier. The consumer warpgroup multiplies with wgmma.
#include <cuda.h>

__device__ unsigned shared(const void* p) { return __cvta_generic_to_shared(p); }

__device__ void wait(unsigned long long* barrier, int parity) {
  asm volatile("{ .reg .pred p; W: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
               "@!p bra W; }" ::"r"(shared(barrier)), "r"(parity) : "memory");
}

// K-major with the 128-byte swizzle, and 1024 bytes between groups of eight rows.
__device__ unsigned long long descriptor(const char* tile) {
  return shared(tile) >> 4 | 64ull << 32 | 1ull << 62;
}

extern "C" __global__ void gathered_ring(const short* a, const int* rows,
                                         const __grid_constant__ CUtensorMap b, float* c, int steps) {
  __shared__ __align__(1024) char a_tiles[2][64 * 128], b_tiles[2][8 * 128];
  __shared__ unsigned long long full[2], empty[2];
  int t = threadIdx.x % 128;
  if (threadIdx.x < 2) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 129;" ::"r"(shared(full + t)) : "memory");
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 4;" ::"r"(shared(empty + t)) : "memory");
  }
  __syncthreads();
  if (threadIdx.x >= 128) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      int slot = step % 2;
      wait(empty + slot, (step / 2 + 1) % 2);
#pragma unroll 1
      for (int row = t / 8; row < 64; row += 16) {
        const short* from = a + (rows[blockIdx.x * 64 + row] * steps + step) * 64 + t % 8 * 8;
        unsigned to = shared(a_tiles[slot] + row * 128 + (t % 8 ^ row % 8) * 16);
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
      }
      unsigned signal = shared(full + slot);
      asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(signal) : "memory");
      if (t == 0) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], 1024;" ::"r"(signal));
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     " [%0], [%1, {%2, %3}], [%4];" ::"r"(shared(b_tiles[slot])), "l"(&b),
                     "r"(step * 64), "r"(0), "r"(signal) : "memory");
      }
    }
    return;
  }
  float d[4] = {};
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    int slot = step % 2;
    wait(full + slot, step / 2 % 2);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    for (int k = 0; k < 128; k += 32)
      asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %5,"
                   " 1, 1, 1, 0, 0;" : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                   : "l"(descriptor(a_tiles[slot] + k)), "l"(descriptor(b_tiles[slot] + k)));
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    asm volatile("wgmma.wait_group.sync.aligned 0;"
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) :: "memory");
    if (t % 32 == 0)
      asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared(empty + slot)) : "memory");
  }
  for (int r = 0; r < 4; ++r)
    c[(blockIdx.x * 64 + t / 32 * 16 + t % 32 / 4 + r / 2 * 8) * 8 + t % 4 * 2 + r % 2] = d[r];
}
