// nvcc -ptx -arch=sm_90a halves.cu
#include <cuda.h>
#include <cuda/ptx>
using namespace cuda::ptx;
// Each block of a pair fetches half of every tile for both, and frees it in both. Then they swap results.
extern "C" __global__ void __cluster_dims__(2) halves(const __grid_constant__ CUtensorMap map, int* out, int steps) {
  __shared__ alignas(128) int tile[16][32], inbox[32];
  __shared__ uint64_t full, empty, posted;
  int t = threadIdx.x, rank = get_sreg_cluster_ctarank(), sum = 0;
  auto in_block = [](auto* local, int rank) { return (decltype(local))__cluster_map_shared_rank(local, rank); };
  if (t == 0) {
    mbarrier_init(&full, 1), mbarrier_init(&empty, 2), mbarrier_init(&posted, 1);
    fence_mbarrier_init(sem_release, scope_cluster);
  }
  barrier_cluster_arrive(), barrier_cluster_wait();
  for (int step = 0; step < steps; ++step) {
    if (t == 0) {
      while (!mbarrier_try_wait_parity(sem_acquire, scope_cluster, &empty, (step + 1) % 2)) {}
      mbarrier_arrive_expect_tx(sem_release, scope_cta, space_shared, &full, sizeof tile);
      int corner[2] = {0, int(blockIdx.x / 2 * steps + step) * 16 + rank * 8};
      cp_async_bulk_tensor(space_cluster, space_global, tile[rank * 8], &map, corner, &full, uint16_t(3));
    }
    while (!mbarrier_try_wait_parity(&full, step % 2)) {}
    for (int row = 0; row < 16; ++row) sum += tile[row][t] * (1 + rank * row);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
    if (t < 2) mbarrier_arrive(sem_release, scope_cluster, space_cluster, in_block(&empty, t));
  }
  if (t == 0) mbarrier_arrive_expect_tx(sem_release, scope_cta, space_shared, &posted, sizeof inbox);
  st_async(in_block(inbox + t, rank ^ 1), sum, in_block(&posted, rank ^ 1));
  while (!mbarrier_try_wait_parity(sem_acquire, scope_cluster, &posted, 0)) {}
  out[blockIdx.x * 32 + t] = inbox[t];
  barrier_cluster_arrive(), barrier_cluster_wait();
}
