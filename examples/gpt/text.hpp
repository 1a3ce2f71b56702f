// Reads a text, and cuts it into windows for training and for validation.
#pragma once

#include <torch/types.h>

#include <cstdio>
#include <cstring>

inline std::vector<std::uint8_t> read_all(std::FILE* file) {
  std::vector<std::uint8_t> text;
  for (int byte = std::getc(file); byte != EOF; byte = std::getc(file)) text.push_back(static_cast<std::uint8_t>(byte));
  return text;
}

inline std::vector<std::uint8_t> read_file(const std::string& path) {
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file{std::fopen(path.c_str(), "rb"), std::fclose};
  auto text = file ? read_all(file.get()) : std::vector<std::uint8_t>{};
  if (!file || std::ferror(file.get()) != 0) throw std::runtime_error(path + ": " + std::strerror(errno));
  if (text.empty()) throw std::runtime_error(path + " is empty: give --text a file with text in it");
  return text;
}

/// The King James Version of 1611, whose copyright has expired. Debian's bible-kjv-text holds it in a form that only
/// the program of bible-kjv reads, which is by Chip Chapin and Matthew Vernon.
inline std::vector<std::uint8_t> read_bible() {
  std::FILE* pipe = popen("bible -f gen1:1-rev22:21 </dev/null 2>/dev/null", "r");
  auto text = pipe != nullptr ? read_all(pipe) : std::vector<std::uint8_t>{};
  if (pipe == nullptr || pclose(pipe) != 0)
    throw std::runtime_error("there is no text: run 'sudo apt-get install bible-kjv', or give --text FILE");
  return text;
}

/// Windows that do not overlap, in an order that depends on the text's length alone. Up to a tenth is held out.
struct Windows {
  torch::Tensor training, validation;

  Windows(const std::string& name, const std::vector<std::uint8_t>& text, std::int64_t length) {
    constexpr std::int64_t least = 20, most_held_out = 1024;
    const std::int64_t count = std::ssize(text) / length, held_out = std::min(count / 10, most_held_out);
    if (count < least)
      throw std::runtime_error(name + " is too short: it has " + std::to_string(text.size()) + " bytes, and needs " +
                               std::to_string(least * length));
    at::manual_seed(0);
    const torch::Tensor all =
        at::tensor(text).unfold(0, length, length).index_select(0, at::randperm(count, torch::kLong));
    validation = all.slice(0, 0, held_out);
    training = all.slice(0, held_out);
  }
};
