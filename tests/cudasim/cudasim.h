// Lets a test read cudasim's counters. There is nothing to link: the function is looked up at run time.
#pragma once

#include <dlfcn.h>

#include <cstdint>

namespace cudasim {

/// Device work is counted when it runs, so synchronise before reading.
struct Counters {
  std::uint64_t launches;         ///< kernels run, those of graph replays included
  std::uint64_t waits;            ///< calls that make the host wait: *Synchronize, blocking copies, frees
  std::uint64_t copies;           ///< memcpy operations
  std::uint64_t copy_bytes;       ///< the bytes that they move
  std::uint64_t memsets;          ///< memset operations
  std::uint64_t allocations;      ///< device, pinned and managed
  std::uint64_t read;             ///< bytes that kernels load from global memory, atomics excluded
  std::uint64_t written;          ///< bytes that they store there
  std::uint64_t wide;             ///< the part of read + written that 16-byte accesses move
  std::uint64_t local_bytes;      ///< loaded from or stored to local memory
  std::uint64_t atomics;          ///< per thread, on global or shared memory
  std::uint64_t instructions;     ///< PTX instructions, per thread
  std::uint64_t sectors;          ///< 32-byte sectors of global memory, each once for every warp's request to it
  std::uint64_t runtime_calls;    ///< calls of the runtime and the driver, a launch being one
  std::uint64_t pointer_queries;  ///< those of them that are cudaPointerGetAttributes
  std::uint64_t devices;          ///< bit d is set if a call used device d's context, which CUDA makes on first use
  std::uint64_t argument_bytes;   ///< of the kernels that were run
};

/// The counts since the last call. It runs no queued work, and is only for programs that run under cudasim.
inline Counters take_counters() {
  return reinterpret_cast<Counters (*)()>(dlsym(RTLD_DEFAULT, "cudasim_take_counters"))();
}

}  // namespace cudasim
