// Replaces a file only by a whole new one.
#pragma once

#include <halfamp/core/printable.hpp>

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <optional>
#include <random>
#include <span>
#include <utility>

namespace halfamp::detail {

namespace fs = std::filesystem;

inline std::string last_system_error() { return std::generic_category().message(errno); }

/// Closes what `open` has returned.
struct open_file {
  int descriptor = -1;

  explicit open_file(int opened = -1) : descriptor(opened) {}
  open_file(const open_file&) = delete;
  open_file& operator=(const open_file&) = delete;

  ~open_file() {
    if (descriptor >= 0) ::close(descriptor);
  }
};

/// A file that is written beside its place, and moved there by `finish` and `commit`. Without those it is removed.
/// Where the system allows, it has no name until it is finished, so that a process that is killed leaves nothing.
class staged_file {
 public:
  struct draft_number {
    std::uint64_t value;
  };

  /// One that `is_shared` has a name from the start, so that other processes can join in.
  explicit staged_file(fs::path target, bool is_shared = false)
      : target_(std::move(target)), number_{std::random_device{}()} {
    struct stat old{};
    const bool exists = ::stat(target_.c_str(), &old) == 0;
    if (!target_.has_filename() || (exists && !S_ISREG(old.st_mode))) refuse("it is a folder or a device; name a file");
#ifdef O_TMPFILE
    if (!is_shared && ::access("/proc/self/fd", X_OK) == 0)
      file_.descriptor = ::open(folder_.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666);
#endif
    if (file_.descriptor < 0) {
      file_.descriptor = ::open(draft_.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0666);
      require(file_.descriptor >= 0);
      has_name_ = true;
    }
    if (exists) mode_ = old.st_mode & 07777;
    if (mode_) (void)::fchmod(file_.descriptor, *mode_ | S_IWUSR);
  }

  /// Joins in another process's shared file, to write to it and `finish`.
  staged_file(fs::path target, draft_number number)
      : target_(std::move(target)),
        number_(number),
        file_(::open(draft_.c_str(), O_WRONLY | O_CLOEXEC)),
        is_guest_(true) {
    if (file_.descriptor < 0) refuse(last_system_error(), "; give every rank the same folder, on a shared file system");
  }

  ~staged_file() {
    if (has_name_) ::unlink(draft_.c_str());
  }

  [[nodiscard]] int descriptor() const { return file_.descriptor; }
  [[nodiscard]] draft_number draft() const { return number_; }

  /// A gap before `offset` reads as zeros.
  void write_at(std::uint64_t offset, std::span<const std::byte> bytes) const {
    while (!bytes.empty()) {
      const ssize_t written = ::pwrite(file_.descriptor, bytes.data(), bytes.size(), static_cast<off_t>(offset));
      if (written < 0 && errno == EINTR) continue;
      require(written > 0);
      offset += static_cast<std::size_t>(written);
      bytes = bytes.subspan(static_cast<std::size_t>(written));
    }
  }

  void resize(std::uint64_t bytes) const { require(::ftruncate(file_.descriptor, static_cast<off_t>(bytes)) == 0); }

  /// Waits until the disk has every byte, since a rename may reach it before the data does.
  void finish() {
    if (mode_) (void)::fchmod(file_.descriptor, *mode_);
    require(::fsync(file_.descriptor) == 0 || errno == EINVAL);
    if (!has_name_ && !is_guest_) {
      const std::string self = concat("/proc/self/fd/", file_.descriptor);
      require(::linkat(AT_FDCWD, self.c_str(), AT_FDCWD, draft_.c_str(), AT_SYMLINK_FOLLOW) == 0);
      has_name_ = true;
    }
    require(::close(std::exchange(file_.descriptor, -1)) == 0);
  }

  void commit() {
    require(::rename(draft_.c_str(), target_.c_str()) == 0);
    has_name_ = false;
    // Not every file system can do this, and either file is whole.
    const open_file folder{::open(folder_.c_str(), O_RDONLY | O_CLOEXEC)};
    if (folder.descriptor >= 0) ::fsync(folder.descriptor);
  }

  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... why) const {
    fail("cannot write '", printable(target_.native()), "': ", why...);
  }

 private:
  void require(bool succeeded) const {
    if (!succeeded) refuse(last_system_error());
  }

  fs::path target_;
  draft_number number_;
  fs::path folder_ = target_.has_parent_path() ? target_.parent_path() : ".";
  fs::path draft_ = folder_ / concat(".halfamp-", number_.value, ".tmp");
  open_file file_;
  /// That of the file that it replaces.
  std::optional<mode_t> mode_;
  bool has_name_ = false, is_guest_ = false;
};

}  // namespace halfamp::detail
