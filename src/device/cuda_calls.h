#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>

namespace kvside::device {

inline void expect(cudaError_t error, const char* what) {
  if (error == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA cannot ") + what + ": " + cudaGetErrorString(error));
}

// The GPU comes first: any other call of a new thread would make a context on GPU 0, with hundreds of MB. The relaxed
// mode keeps this thread's calls from spoiling a graph that the engine is capturing on another.
inline cudaError_t try_to_enter(int gpu) {
  const cudaError_t error = cudaSetDevice(gpu);
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  return error != cudaSuccess ? error : cudaThreadExchangeStreamCaptureMode(&mode);
}

inline void enter(int gpu) { expect(try_to_enter(gpu), "use the GPU"); }

}  // namespace kvside::device
