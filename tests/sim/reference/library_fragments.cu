// nvcc -ptx -arch=sm_90a -std=c++17 --expt-relaxed-constexpr -I CUTLASS/include library_fragments.cu
// CUTLASS 4.2's CuTe picks each instruction and says which thread holds which element. No PTX and
// no layout is written here.
#include <cute/tensor.hpp>

using namespace cute;

template <int ROWS, int COLUMNS, class Pointer>
__device__ auto matrix(Pointer p) {
  return make_tensor(p, Layout<Shape<Int<ROWS>, Int<COLUMNS>>, Stride<Int<COLUMNS>, _1>>{});
}

// c = a @ b.T, by one mma.sync.
template <class Op, class A, class B>
__device__ void warp_product(const A* a, const B* b, int* c) {
  auto mma = make_tiled_mma(Op{});
  auto mine = mma.get_slice(threadIdx.x);
  auto x = matrix<16, 32>(make_gmem_ptr(a));
  auto y = matrix<8, 32>(make_gmem_ptr(b));
  auto z = matrix<16, 8>(make_gmem_ptr(c));
  auto p = mine.partition_fragment_A(x);
  auto q = mine.partition_fragment_B(y);
  auto sum = mine.partition_fragment_C(z);
  copy(mine.partition_A(x), p);
  copy(mine.partition_B(y), q);
  clear(sum);
  gemm(mma, p, q, sum);
  copy(sum, mine.partition_C(z));
}

template <int ROWS, class T>
__device__ auto staged(const T* from, T* to) {
  auto atom = GMMA::Layout_K_SW32_Atom<T>{};
  auto tile = make_tensor(make_smem_ptr(to), tile_to_shape(atom, Shape<Int<ROWS>, _32>{}));
#pragma unroll 1
  for (int i = threadIdx.x; i < ROWS * 32; i += 128) tile(i / 32, i % 32) = from[i];
  return tile;
}

// The same by one wgmma, with A in registers or in shared memory.
template <class Op, bool A_IN_REGISTERS, class A, class B>
__device__ void warpgroup_product(const A* a, const B* b, int* c) {
  __shared__ __align__(1024) char room[72 * 32];
  auto mma = make_tiled_mma(Op{});
  auto mine = mma.get_slice(threadIdx.x);
  auto x = staged<64>(a, (A*)room);
  auto y = staged<8>(b, (B*)room + 64 * 32);
  auto z = matrix<64, 8>(make_gmem_ptr(c));
  tma_store_fence();
  __syncthreads();
  auto p = mine.partition_fragment_A(x);
  if constexpr (A_IN_REGISTERS) copy(mine.partition_A(x), p);
  auto sum = mine.partition_fragment_C(z);
  clear(sum);
  warpgroup_fence_operand(sum);
  if constexpr (A_IN_REGISTERS) {
    auto words = recast<uint32_t>(p);
    warpgroup_fence_operand(words);
  }
  warpgroup_arrive();
  gemm(mma, p, mine.partition_fragment_B(y), sum);
  warpgroup_commit_batch();
  warpgroup_wait<0>();
  warpgroup_fence_operand(sum);
  copy(sum, mine.partition_C(z));
}

// Copies an 8 by 8 matrix through shared memory. One side is ldmatrix or stmatrix, and the other
// side has plain accesses.
template <class Op, bool STORE, class Order>
__device__ void through_shared(const uint16_t* from, uint16_t* to) {
  __shared__ __align__(16) uint16_t room[64];
  auto tile = make_tensor(make_smem_ptr(room), make_layout(Shape<_8, _8>{}, Order{}));
  auto pairs = make_tiled_copy(Copy_Atom<Op, uint16_t>{}, Layout<Shape<_8, _4>, Stride<_4, _1>>{},
                               Layout<Shape<_1, _2>>{});
  auto mine = pairs.get_slice(threadIdx.x);
  if constexpr (STORE) {
    auto source = mine.partition_S(matrix<8, 8>(make_gmem_ptr(from)));
    auto held = make_tensor<uint16_t>(shape(source));
    copy(source, held);
    copy(pairs, held, mine.partition_D(tile));
    __syncthreads();
    for (int i = threadIdx.x; i < 64; i += 32) to[i] = tile(i / 8, i % 8);
  } else {
    for (int i = threadIdx.x; i < 64; i += 32) tile(i / 8, i % 8) = from[i];
    __syncthreads();
    auto target = mine.partition_D(matrix<8, 8>(make_gmem_ptr(to)));
    auto held = make_tensor<uint16_t>(shape(target));
    copy(pairs, mine.partition_S(tile), held);
    copy(held, target);
  }
}

using s8 = int8_t;
using u8 = uint8_t;
#define PRODUCTS(A, B, TYPES)                                                          \
  extern "C" __global__ void mma_##A##_##B(const A* a, const B* b, int* c) {           \
    warp_product<SM80_16x8x32_S32##TYPES##S32_TN>(a, b, c);                            \
  }                                                                                    \
  extern "C" __global__ void wgmma_##A##_##B(const A* a, const B* b, int* c) {         \
    warpgroup_product<SM90_64x8x32_S32##TYPES##_SS_TN, false>(a, b, c);                \
  }                                                                                    \
  extern "C" __global__ void wgmma_##A##_##B##_held(const A* a, const B* b, int* c) {  \
    warpgroup_product<SM90_64x8x32_S32##TYPES##_RS_TN, true>(a, b, c);                 \
  }
PRODUCTS(u8, u8, U8U8)
PRODUCTS(u8, s8, U8S8)
PRODUCTS(s8, u8, S8U8)

#define MOVE(NAME, ...)                                                  \
  extern "C" __global__ void NAME(const uint16_t* from, uint16_t* to) {  \
    through_shared<__VA_ARGS__>(from, to);                               \
  }
MOVE(ldmatrix_x1, SM75_U32x1_LDSM_N, false, LayoutRight)
MOVE(ldmatrix_x1_trans, SM75_U16x2_LDSM_T, false, LayoutLeft)
MOVE(stmatrix_x1, SM90_U32x1_STSM_N, true, LayoutRight)
MOVE(stmatrix_x1_trans, SM90_U16x2_STSM_T, true, LayoutLeft)
