// Streams arrays into a new file, from one process or from many.
#pragma once

#include <halfamp/interop/safetensors/header.hpp>
#include <halfamp/interop/safetensors/staging.hpp>
#include <halfamp/interop/staged_file.hpp>
#include <halfamp/optim/team.hpp>

namespace halfamp::detail::safetensors {

/// An array, and the tensor that has this rank's share of it.
struct array_to_write {
  stored_array array;
  const parameter* tensor;
  int slot;
};

class writer {
 public:
  /// Wide elements come first, so that every array is aligned, and then names decide. The place of each byte thus
  /// follows from the names, types and shapes alone.
  template <executor Executor>
  writer(const Executor& exec, metadata entries, std::vector<array_to_write> arrays)
      : through_(exec),
        arrays_(std::move(arrays)),
        contents_(laid_out(std::move(entries), arrays_)),
        blank_header_(encode(contents_)),
        checksums_(contents_.arrays) {}

  /// Rank 0 makes the file, each rank writes its shares, and rank 0 then writes the header, with the checksums.
  void write(const fs::path& path, team& ranks) {
    const bool leads = ranks.rank() == 0;
    ranks.require_same(blank_header_, "has another scaler's state or count of steps than rank 0: save after update()");
    std::optional<staged_file> file;
    std::uint64_t draft = 0;
    ranks.together([&] {
      if (leads) draft = begin(file.emplace(path, ranks.size() > 1));
    });
    ranks.add_up({&draft, 1});
    ranks.together([&] {
      if (!leads) file.emplace(path, staged_file::draft_number{draft});
      for (std::size_t i = 0; i < arrays_.size(); ++i)
        write_part(*file, share_of(contents_.arrays[i], *arrays_[i].tensor, arrays_[i].slot));
      if (!leads) file->finish();
    });
    ranks.add_up(checksums_.numbers());
    ranks.together([&] {
      if (leads) end(*file);
    });
  }

 private:
  static header laid_out(metadata entries, std::vector<array_to_write>& arrays) {
    std::sort(arrays.begin(), arrays.end(), [](const array_to_write& a, const array_to_write& b) {
      const std::size_t first = width_of(a.array.type), second = width_of(b.array.type);
      return first != second ? first > second : a.array.name < b.array.name;
    });
    header contents{std::move(entries), {}};
    for (array_to_write& each : arrays) {
      each.array.begin = contents.data_bytes();
      contents.arrays.push_back(std::move(each.array));
    }
    return contents;
  }

  [[nodiscard]] std::uint64_t begin(const staged_file& file) const {
    if (blank_header_.size() - length_bytes > max_header_bytes || arrays_.size() > max_arrays)
      file.refuse("it would have ", arrays_.size(), " arrays and a header of ", blank_header_.size(),
                  " bytes, and the limits are ", max_arrays, " and ", max_header_bytes,
                  ": join small tensors, or shorten their names");
    return file.draft().value;
  }

  void write_part(const staged_file& file, const array_part& part) {
    checksum total;
    const std::size_t most = through_.is_host ? cached_bytes : piece_bytes;
    for (std::uint64_t done = 0; done < part.bytes; done += most) {
      std::span piece{part.data + done, std::min<std::size_t>(most, part.bytes - done)};
      if (!through_.is_host) {
        through_.space.read(through_.buffer(), piece.data(), piece.size());
        piece = {through_.buffer(), piece.size()};
      }
      total.add(part.offset + done, piece);
      file.write_at(blank_header_.size() + part.array->begin + part.offset + done, piece);
    }
    checksums_.add(*part.array, total);
  }

  void end(staged_file& file) {
    for (stored_array& array : contents_.arrays) array.checksum_text = checksums_.text(array);
    const std::string text = encode(contents_);
    file.write_at(0, std::as_bytes(std::span{text}));
    file.finish();
    file.commit();
  }

  staging through_;
  std::vector<array_to_write> arrays_;
  header contents_;
  /// With checksums of zero. It is as long as the real one.
  std::string blank_header_;
  checksum_table checksums_;
};

}  // namespace halfamp::detail::safetensors
