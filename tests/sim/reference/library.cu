// nvcc -ptx -arch=sm_80 library.cu
// The maths library in double precision, with its calls, tables and local arrays, and the
// reductions over a warp and a block. Each function's result is divided by the expected value.
extern "C" __global__ void library(const double* xs, const double* ys, const unsigned* bits,
                                   double* ratios, const double* want, unsigned* words) {
  int t = threadIdx.x;
  double x = xs[t], y = ys[t], small = fmin(x, 9.0);
  double results[] = {sin(x),     exp(small),  log(x),   tanh(x), pow(small, y),
                      fmod(x, y), atan2(x, y), round(x), cbrt(x), rsqrt(x)};
  for (int r = 0; r < 10; ++r) ratios[r * 64 + t] = results[r] / want[r * 64 + t];
  unsigned v = bits[t];
  unsigned reduced[] = {__reduce_add_sync(~0u, v), __reduce_min_sync(~0u, v),
                        __ballot_sync(~0u, v & 1), (unsigned)__syncthreads_count(v & 1)};
  for (int r = 0; r < 4; ++r) words[r * 2 + t / 32] = reduced[r];
}
