// checkpoint FOLDER: times saving and loading GPT-2 small with AdamW, beside a plain write and read of the same arrays.
#include "../../tests/support/gpt2.hpp"
#include "../support/timing.hpp"

#include <halfamp/halfamp.hpp>
#include <halfamp/interop/safetensors.hpp>

#include <sys/resource.h>

namespace {

namespace fs = std::filesystem;
using arrays = std::vector<std::span<std::byte>>;

void require(bool succeeded) {
  if (!succeeded) throw std::system_error(errno, std::generic_category());
}

/// As durable as a checkpoint: a new file is flushed to the disk, and then takes the old one's name.
void write_plainly(const fs::path& path, const arrays& all) {
  const fs::path draft = path.string() + ".part";
  const int file = ::creat(draft.c_str(), 0666), folder = ::open(path.parent_path().c_str(), O_RDONLY);
  for (const auto array : all) require(::write(file, array.data(), array.size()) == std::ssize(array));
  require(::fsync(file) == 0 && ::close(file) == 0);
  fs::rename(draft, path);
  require(::fsync(folder) == 0 && ::close(folder) == 0);
}

void read_plainly(const fs::path& path, const arrays& all) {
  const int file = ::open(path.c_str(), O_RDONLY);
  for (const auto array : all) require(::read(file, array.data(), array.size()) == std::ssize(array));
  ::close(file);
}

void drop_from_cache(const fs::path& path) {
  const int file = ::open(path.c_str(), O_RDONLY);
  require(::posix_fadvise(file, 0, 0, POSIX_FADV_DONTNEED) == 0);
  ::close(file);
}

double peak_mebibytes() {
  rusage usage{};
  ::getrusage(RUSAGE_SELF, &usage);
  return static_cast<double>(usage.ru_maxrss) / 1024;
}

}  // namespace

int main(int argc, char** argv) {
  const fs::path folder = argc > 1 ? argv[1] : ".", ours = folder / "run.safetensors", plain = folder / "plain";
  const halfamp::cpu_executor exec;
  halfamp::loss_scaler scaler{exec};
  halfamp::adamw optimizer{exec};
  std::vector<std::vector<halfamp::bfloat16>> tensors;
  arrays all;
  std::minstd_rand random;
  for (const std::size_t size : test::gpt2_sizes()) {
    std::vector<halfamp::bfloat16> weights(size);
    for (auto& weight : weights) weight = halfamp::bfloat16{static_cast<float>(random()) * 0x1p-31F};
    tensors.push_back(weights);
    const std::span gradients{tensors.back()};
    all.push_back(std::as_writable_bytes(std::span{tensors.emplace_back(std::move(weights))}));
    optimizer.add(tensors.back(), gradients);
  }
  optimizer.step();
  for (const auto& view : optimizer.state_views())
    all.push_back(std::as_writable_bytes(std::span{view.data, view.count}));

  const double peak_before = peak_mebibytes();
  const auto save = [&] { halfamp::save_checkpoint(ours, optimizer, scaler); };
  const auto load = [&] { halfamp::load_checkpoint(ours, optimizer, scaler); };
  const auto read = [&] { read_plainly(plain, all); };
  const auto saving = bench::median_seconds({save, [&] { write_plainly(plain, all); }}, 5);
  const auto cold =
      bench::median_seconds({[&] { drop_from_cache(ours); }, load, [&] { drop_from_cache(plain); }, read}, 5);
  const auto warm = bench::median_seconds({load, read}, 9);

  const double gigabytes = static_cast<double>(fs::file_size(ours)) / 1e9;
  std::printf("\nGPT-2 small in bfloat16 with AdamW: %.2f GB, on %d CPU threads.\n\n", gigabytes, exec.threads());
  std::puts("| | checkpoint | plain, on one thread | share of its speed |\n| --- | --- | --- | --- |");
  const auto print = [&](const char* name, double seconds, double plain_seconds) {
    std::printf("| %s | %.2f GB/s | %.2f GB/s | %.0f%% |\n", name, gigabytes / seconds, gigabytes / plain_seconds,
                100 * plain_seconds / seconds);
  };
  print("save, to the disk", saving[0], saving[1]);
  print("load, from the disk", cold[1], cold[3]);
  print("load, from the page cache", warm[0], warm[1]);
  std::printf("\nThe peak of the process's memory rose by %.0f MiB.\n", peak_mebibytes() - peak_before);
}
