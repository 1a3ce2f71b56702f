// Streams arrays into a new file.
#pragma once

#include <halfamp/interop/safetensors/header.hpp>
#include <halfamp/interop/safetensors/staging.hpp>
#include <halfamp/interop/staged_file.hpp>

namespace halfamp::detail::safetensors {

struct array_to_write {
  stored_array array;
  /// In the executor's memory.
  const void* data;
};

inline checksum write_array(const staged_file& file, std::uint64_t place, const array_to_write& written,
                            const staging& through) {
  checksum total;
  const std::uint64_t bytes = written.array.bytes();
  const std::size_t most = through.is_host ? cached_bytes : piece_bytes;
  for (std::uint64_t done = 0; done < bytes; done += most) {
    std::span piece{static_cast<const std::byte*>(written.data) + done, std::min<std::size_t>(most, bytes - done)};
    if (!through.is_host) {
      through.space.read(through.buffer(), piece.data(), piece.size());
      piece = {through.buffer(), piece.size()};
    }
    total.add(done, piece);
    file.write_at(place + done, piece);
  }
  return total;
}

/// Wide elements come first, so that every array is aligned, and then names decide. The place of each byte thus follows
/// from the names, types and shapes alone. The header is written last, with the checksums.
inline void write_file(const fs::path& path, metadata entries, std::vector<array_to_write> arrays,
                       const staging& through) {
  staged_file file{path};
  std::sort(arrays.begin(), arrays.end(), [](const array_to_write& a, const array_to_write& b) {
    const std::size_t first = size_of(a.array.type), second = size_of(b.array.type);
    return first != second ? first > second : a.array.name < b.array.name;
  });
  header contents{std::move(entries), {}};
  for (array_to_write& each : arrays) {
    each.array.begin = contents.data_bytes();
    contents.arrays.push_back(each.array);
  }
  const std::size_t data_begin = encode(contents).size();
  if (data_begin - length_bytes > max_header_bytes || arrays.size() > max_arrays)
    file.refuse("it would have ", arrays.size(), " arrays and a header of ", data_begin, " bytes, and the limits are ",
                max_arrays, " and ", max_header_bytes, ": join small tensors, or shorten their names");

  for (std::size_t i = 0; i < arrays.size(); ++i)
    contents.arrays[i].checksum_text = write_array(file, data_begin + arrays[i].array.begin, arrays[i], through).text();
  const std::string text = encode(contents);
  file.write_at(0, std::as_bytes(std::span{text}));
  file.finish();
  file.commit();
}

}  // namespace halfamp::detail::safetensors
