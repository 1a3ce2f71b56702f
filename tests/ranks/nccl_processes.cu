// NCCL itself, in one of the processes that each_gpu.sh starts. Rank 0 leaves the communicator's id in a file.
#include "ranks/nccl_world.hpp"

#include <doctest/doctest.h>

#include <filesystem>
#include <fstream>
#include <thread>

void test::on_ranks(int, const std::function<void(ncclComm_t)>& work) {
  static int worlds = 0;
  const char* folder = std::getenv("RANKS_FOLDER");
  REQUIRE_MESSAGE(folder != nullptr, "start this with each_gpu.sh");
  const int rank = std::stoi(std::getenv("RANK")), ranks = std::stoi(std::getenv("RANKS"));
  const std::string file = folder + ("/id" + std::to_string(worlds++));
  ncclUniqueId id{};
  if (rank == 0) {
    REQUIRE_EQ(ncclGetUniqueId(&id), ncclSuccess);
    std::ofstream{file + ".part", std::ios::binary}.write(id.internal, sizeof id.internal);
    std::filesystem::rename(file + ".part", file);
  }
  while (!std::ifstream{file, std::ios::binary}.read(id.internal, sizeof id.internal))
    std::this_thread::sleep_for(std::chrono::milliseconds{10});

  ncclComm_t comm = nullptr;
  REQUIRE_EQ(ncclCommInitRank(&comm, ranks, id, rank), ncclSuccess);
  work(comm);
  CHECK_EQ(cudaDeviceSynchronize(), cudaSuccess);
  CHECK_EQ(ncclCommDestroy(comm), ncclSuccess);
}

void test::once_for_stream(ncclComm_t, const std::function<void()>& action) { action(); }
