// CUTLASS's Hopper int8 GEMM as a peer of run.py: one scale, no bias, a residual if asked, and
// always a relu, which costs one instruction a value and halves the kernels to compile. Its
// launches overlap by programmatic dependent launch (PDL), as qfuse's do.
//
// It prints a line when it is ready. Then, for each line "M K N s8|bf16 RESIDUAL SETS LAUNCHES" on
// standard input, it prints {"us": TIME} for the best of its tiles, or {"refused": REASON}.
//
// Build it ahead, since that takes minutes. CUTLASS is cutlass_library/source in the wheel
// nvidia-cutlass==4.2.0.0, and nvcc is from CUDA 13.0:
//
//   nvcc -std=c++17 -O3 -DNDEBUG --expt-relaxed-constexpr -gencode=arch=compute_90a,code=sm_90a
//        -cudart static -Xlinker -s -I $CUTLASS/include cutlass_peer.cu -o cutlass_peer
#define CUTLASS_ENABLE_GDC_FOR_SM90
#include <cuda_runtime.h>
#include <cutlass/cutlass.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cute/tensor.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
#include <iostream>
#include <memory>
#include <string>
#include <vector>

namespace {

namespace epilogue = cutlass::epilogue;
namespace gemm = cutlass::gemm;
using cute::Int;

// The method of method.py.
constexpr int WARM_REPLAYS = 2;
constexpr int TIMED_REPLAYS = 9;

template <class Status>
void check(Status status, const char* call) {
  if (status != Status{}) {
    std::cerr << "cutlass_peer: " << call << " gave status " << int(status) << std::endl;
    std::exit(1);
  }
}
#define CHECK(call) check(call, #call)

struct Request {
  int m, k, n;
  std::string result;
  bool residual;
  int sets, launches;
};

template <class Element>
__global__ void fill_with_noise(Element* data, size_t size, uint32_t seed) {
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < size; i += gridDim.x * blockDim.x) {
    uint32_t hash = i + seed;
    hash = (hash ^ hash >> 16) * 0x7feb352d;
    hash = (hash ^ hash >> 15) * 0x846ca68b;
    data[i] = Element(float(int8_t(hash >> 24)));
  }
}

template <class Element>
using Buffer = std::unique_ptr<Element, decltype(&cudaFree)>;

template <class Element>
Buffer<Element> random_matrix(size_t rows, size_t columns) {
  Element* data;
  CHECK(cudaMalloc(&data, rows * columns * sizeof(Element)));
  fill_with_noise<<<1024, 256>>>(data, rows * columns, std::rand());
  return {data, cudaFree};
}

template <class Result>
struct Operands {
  Buffer<int8_t> source, weights;
  Buffer<Result> residual, result;
};

// Microseconds for one call of `launch(index, stream)`, from replays of a graph of `launches`.
template <class Launch>
float median_us(int launches, Launch launch) {
  cudaStream_t stream;
  cudaGraph_t graph;
  cudaGraphExec_t replay;
  cudaEvent_t start, end;
  CHECK(cudaStreamCreate(&stream));
  CHECK(cudaEventCreate(&start));
  CHECK(cudaEventCreate(&end));
  CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
  for (int index = 0; index < launches; index++) launch(index, stream);
  CHECK(cudaStreamEndCapture(stream, &graph));
  CHECK(cudaGraphInstantiate(&replay, graph));

  std::array<float, WARM_REPLAYS + TIMED_REPLAYS> milliseconds;
  for (float& sample : milliseconds) {
    CHECK(cudaEventRecord(start, stream));
    CHECK(cudaGraphLaunch(replay, stream));
    CHECK(cudaEventRecord(end, stream));
    CHECK(cudaEventSynchronize(end));
    CHECK(cudaEventElapsedTime(&sample, start, end));
  }
  CHECK(cudaGraphExecDestroy(replay));
  CHECK(cudaGraphDestroy(graph));
  CHECK(cudaEventDestroy(end));
  CHECK(cudaEventDestroy(start));
  CHECK(cudaStreamDestroy(stream));
  std::sort(milliseconds.begin() + WARM_REPLAYS, milliseconds.end());
  return milliseconds[WARM_REPLAYS + TIMED_REPLAYS / 2] * 1000 / launches;
}

struct Pingpong {
  using Mainloop = gemm::KernelTmaWarpSpecializedPingpong;
  using Epilogue = epilogue::TmaWarpSpecialized;
};

struct Cooperative {
  using Mainloop = gemm::KernelTmaWarpSpecializedCooperative;
  using Epilogue = epilogue::TmaWarpSpecializedCooperative;
};

template <class Result, class Schedule, int TILE_M, int TILE_N, int TILE_K, int CLUSTER>
struct Kernel {
  using Sm90 = cutlass::arch::Sm90;
  using TensorOp = cutlass::arch::OpClassTensorOp;
  using Rows = cutlass::layout::RowMajor;
  using Columns = cutlass::layout::ColumnMajor;
  using Tile = cute::Shape<Int<TILE_M>, Int<TILE_N>, Int<TILE_K>>;
  using Cluster = cute::Shape<Int<CLUSTER>, Int<1>, Int<1>>;
  static constexpr int TMA_BYTES = 16;
  static constexpr int RESULT_ALIGNMENT = TMA_BYTES / sizeof(Result);

  using Epilogue = typename epilogue::collective::CollectiveBuilder<
      Sm90, TensorOp, Tile, Cluster, epilogue::collective::EpilogueTileAuto, int32_t, float,
      Result, Rows, RESULT_ALIGNMENT, Result, Rows, RESULT_ALIGNMENT, typename Schedule::Epilogue,
      epilogue::fusion::LinCombEltAct<epilogue::thread::ReLu, Result, float>>::CollectiveOp;
  using Mainloop = typename gemm::collective::CollectiveBuilder<
      Sm90, TensorOp, int8_t, Rows, TMA_BYTES, int8_t, Columns, TMA_BYTES, int32_t, Tile, Cluster,
      gemm::collective::StageCountAutoCarveout<sizeof(typename Epilogue::SharedStorage)>,
      typename Schedule::Mainloop>::CollectiveOp;
  using Gemm = gemm::device::GemmUniversalAdapter<
      gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop, Epilogue>>;

  static typename Gemm::Arguments arguments(const Request& request, const Operands<Result>& set,
                                            int swizzle) {
    auto pitch = [](int64_t columns) { return cute::make_stride(columns, Int<1>(), int64_t(0)); };
    float residual_scale = request.residual ? 0.4f : 0.0f;  // At zero CUTLASS skips the load.
    typename Gemm::Arguments arguments{
        gemm::GemmUniversalMode::kGemm,
        {request.m, request.n, request.k, 1},
        {set.source.get(), pitch(request.k), set.weights.get(), pitch(request.k)},
        {{1e-4f, residual_scale},
         set.residual.get(), pitch(request.n), set.result.get(), pitch(request.n)},
        {0, cutlass::KernelHardwareInfo::query_device_multiprocessor_count()}};
    arguments.scheduler.max_swizzle_size = swizzle;
    return arguments;
  }

  // The time with the better order of tiles; infinite if CUTLASS refuses the shape.
  static float best_us(const Request& request, const std::vector<Operands<Result>>& sets) {
    float best = INFINITY;
    for (int swizzle : {1, 8}) {
      if (Gemm::can_implement(arguments(request, sets[0], swizzle)) != cutlass::Status::kSuccess)
        continue;
      best = std::min(best, median_us(request.launches, [&](int index, cudaStream_t stream) {
        const auto given = arguments(request, sets[index % sets.size()], swizzle);
        CHECK(Gemm().run(given, nullptr, stream, nullptr, /*launch_with_pdl=*/true));
      }));
    }
    return best;
  }
};

template <class Result>
float best_us(const Request& request) {
  std::vector<Operands<Result>> sets;
  for (int set = 0; set < request.sets; set++)
    sets.push_back({random_matrix<int8_t>(request.m, request.k),
                    random_matrix<int8_t>(request.n, request.k),
                    random_matrix<Result>(request.m, request.n),
                    random_matrix<Result>(request.m, request.n)});
  CHECK(cudaDeviceSynchronize());
  return std::min({Kernel<Result, Pingpong, 128, 128, 128, 2>::best_us(request, sets),
                   Kernel<Result, Pingpong, 64, 128, 128, 1>::best_us(request, sets),
                   Kernel<Result, Pingpong, 64, 32, 256, 1>::best_us(request, sets),
                   Kernel<Result, Pingpong, 64, 64, 256, 1>::best_us(request, sets),
                   Kernel<Result, Cooperative, 256, 128, 128, 2>::best_us(request, sets),
                   Kernel<Result, Cooperative, 128, 256, 128, 2>::best_us(request, sets)});
}

}  // namespace

int main() {
  CHECK(cudaSetDevice(0));
  std::cout << "ready" << std::endl;
  Request request;
  while (std::cin >> request.m >> request.k >> request.n >> request.result >> request.residual >>
         request.sets >> request.launches) {
    float us = request.result == "bf16" ? best_us<cutlass::bfloat16_t>(request)
                                        : best_us<int8_t>(request);
    if (std::isfinite(us))
      std::cout << R"({"us": )" << us << "}" << std::endl;
    else
      std::cout << R"({"refused": "no tile can implement the shape"})" << std::endl;
  }
}
