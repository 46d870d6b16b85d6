// nvcc -ptx -arch=sm_90a map_in_memory.cu
// Each block loads a box through its own tensor map, from a table in global memory. All the PTX is
// that of CUDA's `cuda::ptx`.
#include <cuda.h>
#include <cuda/ptx>

using namespace cuda::ptx;

extern "C" __global__ void map_in_memory(const CUtensorMap* maps, float* out) {
  __shared__ __align__(128) float box[4 * 8];
  __shared__ uint64_t full;
  if (threadIdx.x == 0) mbarrier_init(&full, 1);
  __syncthreads();
  if (threadIdx.x == 0) {
    const CUtensorMap* map = maps + blockIdx.x;
    fence_proxy_tensormap_generic(sem_acquire, scope_sys, map, n32_t<128>{});
    mbarrier_arrive_expect_tx(sem_release, scope_cta, space_shared, &full, sizeof box);
    const int32_t corner[] = {4, 1};
    cp_async_bulk_tensor(space_cluster, space_global, box, map, corner, &full);
  }
  while (!mbarrier_try_wait_parity(&full, 0)) {}
  out[blockIdx.x * 32 + threadIdx.x] = box[threadIdx.x];
}
