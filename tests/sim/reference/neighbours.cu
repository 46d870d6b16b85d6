// nvcc -ptx -arch=sm_90 neighbours.cu
#include <cooperative_groups.h>
// Each block posts its place to the next of its cluster, and adds its numbers to the first one's totals.
extern "C" __global__ void __cluster_dims__(2, 2, 1) neighbours(const int* x, int* places, int* sums) {
  __shared__ int inbox[6], totals[64];
  auto cluster = cooperative_groups::this_cluster();
  int t = threadIdx.x, block = blockIdx.y * gridDim.x + blockIdx.x, rank = cluster.block_rank();
  totals[t] = 0;
  cluster.sync();
  if (t == 0) {
    int* next = cluster.map_shared_rank(inbox, (rank + 1) % cluster.num_blocks());
    dim3 inner = cluster.block_index(), outer = __clusterIdx();
    next[0] = block, next[1] = rank, next[2] = inner.x, next[3] = inner.y, next[4] = outer.x, next[5] = outer.y;
  }
  atomicAdd(cluster.map_shared_rank(totals, 0) + t, x[block * 64 + t]);
  cluster.sync();
  if (t < 6) places[block * 6 + t] = inbox[t];
  sums[block * 64 + t] = cluster.map_shared_rank(totals, 0)[t];
  cluster.sync();  // the first block must outlive the others' reads
}
