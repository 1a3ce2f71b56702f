// Folders, files, and an optimizer's state as text that can be compared.
#pragma once

#include "support/executor.hpp"

#include <halfamp/interop/safetensors.hpp>

#include <fstream>
#include <sstream>

namespace test {

namespace fs = std::filesystem;

/// A new folder, which is removed at the end.
struct folder {
  fs::path path = fs::temp_directory_path() / ("halfamp-checkpoint-" + std::to_string(std::random_device{}()));
  fs::path file = path / "run.safetensors";

  folder() { fs::create_directory(path); }
  folder(const folder&) = delete;
  folder& operator=(const folder&) = delete;
  ~folder() { fs::remove_all(path); }

  [[nodiscard]] std::ptrdiff_t files() const { return std::distance(fs::directory_iterator{path}, {}); }
};

inline std::string contents_of(const fs::path& file) {
  std::ostringstream text;
  text << std::ifstream{file, std::ios::binary}.rdbuf();
  return text.str();
}

inline const fs::path& write(const fs::path& file, const std::string& contents) {
  fs::remove(file);  // ext4 waits for the disk when a file is emptied and written anew
  std::ofstream{file, std::ios::binary} << contents;
  return file;
}

/// The bits of some memory of the executor's.
inline std::string bits_at(const void* data, std::size_t bytes) {
  std::string bits(bytes, '\0');
  if (bytes != 0) copy(bits.data(), data, bytes);
  return bits;
}

/// An optimizer's state as its public calls show it, with no help from a checkpoint.
template <class Optimizer>
std::map<std::string, std::string> state_of(const Optimizer& optimizer) {
  std::map<std::string, std::string> state{{"steps", std::to_string(optimizer.steps())}};
  for (const auto& array : optimizer.state_arrays()) state[array.name] = bits_at(array.data, array.bytes());
  for (std::size_t i = 0; i < optimizer.gradients().size(); ++i)
    state["steps of " + std::string{optimizer.gradients()[i].name}] +=
        std::to_string(optimizer.tensor_steps(i)) + (optimizer.is_active(i) ? " active" : " inactive");
  return state;
}

using any_adamw = halfamp::adamw<executor, halfamp::state_size>;
inline constexpr halfamp::state_size all_sizes[] = {halfamp::full_state, halfamp::half_state, halfamp::quarter_state};

/// The name of the first part in which two states differ.
inline std::string difference(const std::map<std::string, std::string>& a,
                              const std::map<std::string, std::string>& b) {
  const auto [in_a, in_b] = std::mismatch(a.begin(), a.end(), b.begin(), b.end());
  return in_a != a.end() ? in_a->first : in_b != b.end() ? in_b->first : "";
}

}  // namespace test

#define CHECK_SAME_STATE(a, b) CHECK_EQ(test::difference(a, b), std::string{})
