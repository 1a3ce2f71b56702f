// Reads a file twice: once to verify it, and once into the executor's memory.
#pragma once

#include <halfamp/interop/safetensors/header.hpp>
#include <halfamp/interop/safetensors/staging.hpp>
#include <halfamp/interop/staged_file.hpp>

namespace halfamp::detail::safetensors {

struct array_to_read {
  const stored_array* array;
  /// In the executor's memory.
  void* data;
  /// The array's, or float32 for an array of float16 or bfloat16.
  dtype type;
};

/// It keeps the file open, so a newer checkpoint may take its name meanwhile.
class reader {
 public:
  /// Refuses what is not a checkpoint with a sound header and all its bytes.
  explicit reader(const fs::path& path)
      : file{path.native()}, opened_(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
    if (opened_.descriptor < 0 || ::fstat(opened_.descriptor, &status_) != 0) file.refuse(last_system_error());
    if (!S_ISREG(status_.st_mode))
      file.refuse("it is ", S_ISDIR(status_.st_mode) ? "a folder" : "a pipe or a device", ": name a file");
    data_begin_ = length_bytes + header_length();
    contents_ = decode(file, text_at(length_bytes, data_begin_ - length_bytes));
    const std::uint64_t has = size() - data_begin_;
    for (const stored_array& array : contents_.arrays) {
      if (array.begin + array.bytes() > has) refuse_as_cut(quote(array.name));
      by_name_.emplace(array.name, &array);
    }
    if (has != contents_.data_bytes()) file.damaged(has - contents_.data_bytes(), " bytes follow its last array");
  }

  const source file;

  [[nodiscard]] const header& contents() const { return contents_; }

  [[nodiscard]] const stored_array* find(std::string_view name) const {
    const auto found = by_name_.find(name);
    return found != by_name_.end() ? found->second : nullptr;
  }

  /// Refuses data that does not match its checksums.
  void verify(const staging& through) const {
    const std::vector<stored_array>& arrays = contents_.arrays;
    std::vector<checksum> totals(arrays.size());
    std::mutex mutex;
    through.share_pieces(
        arrays.size(), [&](std::size_t index) { return arrays[index].bytes(); },
        [&](std::size_t index, std::uint64_t offset, std::size_t bytes, std::byte* scratch) {
          checksum piece;
          for (const std::uint64_t end = offset + bytes; offset < end; offset += cached_bytes) {
            const std::span part{scratch, std::min<std::size_t>(cached_bytes, end - offset)};
            if (read_at(data_begin_ + arrays[index].begin + offset, part)) piece.add(offset, part);
          }
          const std::lock_guard lock{mutex};
          totals[index] += piece;
        });
    require_steady("");
    for (std::size_t i = 0; i < arrays.size(); ++i)
      if (totals[i].text() != arrays[i].checksum_text)
        file.damaged("the data of ", quote(arrays[i].name), " does not match its checksum");
  }

  /// Allocates nothing, unless it fails.
  void read(std::span<const array_to_read> targets, const staging& through) const {
    const auto is_direct = [&](const array_to_read& to) { return through.is_host && to.type == to.array->type; };
    through.share_pieces(
        targets.size(),
        [&](std::size_t index) { return is_direct(targets[index]) ? targets[index].array->bytes() : 0; },
        [&](std::size_t index, std::uint64_t offset, std::size_t bytes, std::byte*) {
          const array_to_read& to = targets[index];
          read_at(data_begin_ + to.array->begin + offset, {static_cast<std::byte*>(to.data) + offset, bytes});
        });
    for (const array_to_read& to : targets)
      if (!is_direct(to)) read_staged(to, through);
    require_steady(". The optimizer now holds a part of it: load a checkpoint again before you go on");
  }

 private:
  /// Stands in the place of an errno.
  static constexpr int ended_early = -1;

  [[nodiscard]] std::uint64_t size() const { return static_cast<std::uint64_t>(status_.st_size); }

  [[noreturn]] void refuse_as_cut(std::string_view within) const {
    file.refuse("it is cut short within ", within, ", after ", size(), " bytes: copy it anew, or use an earlier one");
  }

  /// Tells what the file is by its first bytes.
  [[nodiscard]] std::uint64_t header_length() const {
    const std::string start = text_at(0, std::min<std::uint64_t>(size(), 64));
    if (start.empty()) file.refuse("it is empty: copy it anew, or use an earlier one");
    if (start.starts_with("version https://git-lfs"))
      file.refuse("it is a Git LFS pointer: run 'git lfs pull' to fetch the file that it stands for");
    if (start.size() <= length_bytes) refuse_as_cut("its header");
    if (start[length_bytes] != '{')
      file.refuse(start.starts_with("PK\3\4") ? "it is a zip archive, such as torch.save writes"
                                              : "it is not a safetensors file",
                  ": give one that save_checkpoint wrote");
    std::uint64_t length = 0;
    std::memcpy(&length, start.data(), length_bytes);
    if (length > max_header_bytes)
      file.damaged("its header claims ", length, " bytes, over the limit of ", max_header_bytes);
    if (length > size() - length_bytes) refuse_as_cut("its header");
    return length;
  }

  [[nodiscard]] std::string text_at(std::uint64_t offset, std::size_t bytes) const {
    std::string text(bytes, '\0');
    if (!read_at(offset, std::as_writable_bytes(std::span{text}))) require_steady("");
    return text;
  }

  /// For any thread. After one failure it reads no more, and `require_steady` reports that.
  bool read_at(std::uint64_t offset, std::span<std::byte> bytes) const noexcept {
    while (!bytes.empty() && problem_ == 0) {
      const ssize_t got = ::pread(opened_.descriptor, bytes.data(), bytes.size(), static_cast<off_t>(offset));
      if (got > 0) {
        offset += static_cast<std::size_t>(got);
        bytes = bytes.subspan(static_cast<std::size_t>(got));
      } else if (got == 0 || errno != EINTR) {
        problem_ = got == 0 ? ended_early : errno;
      }
    }
    return bytes.empty();
  }

  /// Refuses a file that could not be read, or that has been written to since it was opened.
  void require_steady(const char* consequence) const {
    if (problem_ > 0) file.refuse(std::generic_category().message(problem_), consequence);
    struct stat now{};
    if (problem_ == ended_early || (::fstat(opened_.descriptor, &now) == 0 && stamp_of(now) != stamp_of(status_)))
      file.refuse("it was changed while it was read", consequence);
  }

  static std::array<std::int64_t, 3> stamp_of(const struct stat& status) {
#ifdef __APPLE__
    return {status.st_size, status.st_mtimespec.tv_sec, status.st_mtimespec.tv_nsec};
#else
    return {status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
#endif
  }

  void read_staged(const array_to_read& to, const staging& through) const {
    const stored_array& from = *to.array;
    const std::size_t width = size_of(from.type), most = piece_bytes / size_of(to.type);
    for (std::size_t done = 0; done < from.count(); done += most) {
      const std::size_t count = std::min(most, from.count() - done);
      std::byte* piece = through.buffer();
      if (!read_at(data_begin_ + from.begin + done * width, {piece, count * width})) return;
      if (from.type != to.type)
        piece = from.type == dtype::float16 ? widened<dtype::float16>(piece, count)
                                            : widened<dtype::bfloat16>(piece, count);
      through.space.write(static_cast<std::byte*>(to.data) + done * size_of(to.type), piece, count * size_of(to.type));
    }
  }

  /// Returns the next piece, which it fills with floats.
  template <dtype From>
  static std::byte* widened(std::byte* piece, std::size_t count) {
    for (std::size_t i = 0; i < count; ++i) {
      bits_t<From> narrow = 0;
      std::memcpy(&narrow, piece + i * sizeof narrow, sizeof narrow);
      const std::uint32_t wide = convert_bits<dtype::float32, From>(narrow);
      std::memcpy(piece + piece_bytes + i * sizeof wide, &wide, sizeof wide);
    }
    return piece + piece_bytes;
  }

  open_file opened_;
  struct stat status_{};
  std::uint64_t data_begin_ = 0;
  header contents_;
  std::map<std::string_view, const stored_array*> by_name_;
  mutable std::atomic<int> problem_ = 0;
};

}  // namespace halfamp::detail::safetensors
