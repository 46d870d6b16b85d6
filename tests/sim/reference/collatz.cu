// nvcc -ptx -arch=sm_80 collatz.cu
// Data-dependent loops, a shared-memory transpose, warp shuffles and an atomic.
extern "C" __global__ void collatz(const int* seeds, int* steps, int* total) {
  __shared__ int tile[8][17];
  int x = threadIdx.x, y = threadIdx.y, base = blockIdx.x * 128, count = 0;
  for (unsigned v = seeds[base + y * 16 + x]; v != 1; ++count) v = v % 2 ? 3 * v + 1 : v / 2;
  tile[y][x] = count;
  __syncthreads();
  int t = y * 16 + x;
  steps[base + t] = tile[t % 8][t / 8];
  for (int d = 16; d; d /= 2) count += __shfl_down_sync(~0u, count, d);
  if (t % 32 == 0) atomicAdd(total, count);
}
