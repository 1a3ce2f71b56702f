// How ranks find out, on the host, that one of them has failed or differs, so that all throw and none is left waiting.
#pragma once

#include <halfamp/optim/team.hpp>

#include <algorithm>
#include <array>
#include <vector>

namespace halfamp::detail {

/// FNV-1a, over the text and an end mark.
inline std::uint64_t hash_of(std::string_view text, std::uint64_t hash = 0xcbf29ce484222325) {
  constexpr std::uint64_t prime = 0x100000001b3;
  for (const char letter : text) hash = (hash ^ static_cast<unsigned char>(letter)) * prime;
  return (hash ^ 0x100) * prime;
}

/// Every meeting gathers a note of one size, so ranks that have come from different calls still meet.
class rank_team : public team {
 public:
  void add_up(std::span<std::uint64_t> numbers) override {
    const auto ranks = static_cast<std::size_t>(size());
    const std::size_t most = std::min(numbers.size(), std::max<std::size_t>(128, (1 << 17) / (ranks + 1)));
    std::vector<std::uint64_t> all;
    together([&] { all.resize(ranks * most); });
    while (!numbers.empty()) {
      const std::size_t count = std::min(most, numbers.size());
      gather_on_host(numbers.data(), all.data(), count * sizeof(std::uint64_t));
      std::fill_n(numbers.begin(), count, 0);
      for (std::size_t i = 0; i < ranks * count; ++i) numbers[i % count] += all[i];
      numbers = numbers.subspan(count);
    }
  }

  void require_same(std::string_view text, std::string_view complaint) override {
    if (const std::size_t other = dissenter(hash_of(text)); other != 0) fail("rank ", other, ' ', complaint);
  }

 protected:
  /// `together`, where `action()` returns a hash of this rank's setup. Returns whether all are equal.
  template <class Action>
  bool meet(const Action& action) {
    note mine{};
    text_buffer cause{};
    catching([&] { mine.value = action(); },
             [&](const char* what) {
               mine.state = has_failed;
               cause = buffer_of(what);
             });
    const bool agrees = gather_notes(mine) == 0;
    const auto failed = std::ranges::find(notes_, has_failed, &note::state);
    if (failed == notes_.end()) return agrees;
    const auto culprit = static_cast<std::size_t>(failed - notes_.begin());
    const std::vector<text_buffer> causes = gather_texts(cause);
    const std::string_view text = causes[culprit].data(), prefix = "halfamp: ";
    fail("on rank ", culprit, ", ", text.substr(text.starts_with(prefix) ? prefix.size() : 0));
  }

  /// Finds the first of the ranks' lines that differs, by halving.
  [[noreturn]] void refuse_difference(const std::vector<std::string>& lines) {
    std::vector<std::uint64_t> hashes{0};
    for (const std::string& line : lines) hashes.push_back(hash_of(line, hashes.back()));
    const auto differs_within = [&](std::size_t count) { return dissenter(hashes[std::min(count, lines.size())]); };
    std::size_t alike = 0;
    for (std::size_t leap = std::size_t{1} << 31; leap != 0; leap /= 2)
      if (differs_within(alike + leap) == 0) alike += leap;
    const std::size_t other = differs_within(alike + 1);
    const auto texts = gather_texts(buffer_of(alike < lines.size() ? lines[alike].c_str() : "has no more tensors"));
    fail("rank 0 ", texts[0].data(), ", but rank ", other, ' ', texts[other].data(),
         ": make the same calls, with the same tensors and options, on every rank");
  }

  /// Comes before the first meeting, which then allocates nothing.
  void make_room_for_notes() { notes_.resize(static_cast<std::size_t>(size())); }

 private:
  enum note_state : std::uint64_t { is_missing, is_well, has_failed };

  struct note {
    std::uint64_t value = 0;
    note_state state = is_well;
  };

  using text_buffer = std::array<char, 1024>;

  virtual void gather_on_host(const void* mine, void* all, std::size_t bytes) = 0;

  void run_together(const callback& action) override {
    meet([&] { return action(), std::uint64_t{0}; });
  }

  static text_buffer buffer_of(std::string_view text) {
    text_buffer buffer{};
    text.copy(buffer.data(), buffer.size() - 1);
    return buffer;
  }

  std::vector<text_buffer> gather_texts(const text_buffer& mine) {
    std::vector<text_buffer> all(notes_.size());
    gather_on_host(&mine, all.data(), sizeof mine);
    for (text_buffer& text : all) text.back() = 0;
    return all;
  }

  /// The lowest rank whose value is not rank 0's, or 0.
  std::size_t gather_notes(const note& mine) {
    std::ranges::fill(notes_, note{0, is_missing});
    gather_on_host(&mine, notes_.data(), sizeof mine);
    if (const auto lost = std::ranges::find(notes_, is_missing, &note::state); lost != notes_.end())
      fail("all_gather returned without the bytes of rank ", lost - notes_.begin(),
           ": it must put every rank's into `all`, or throw");
    const auto other = std::ranges::find_if(notes_, [&](const note& each) { return each.value != notes_[0].value; });
    return other != notes_.end() ? static_cast<std::size_t>(other - notes_.begin()) : 0;
  }

  std::size_t dissenter(std::uint64_t value) { return gather_notes({value, is_well}); }

  std::vector<note> notes_;
};

}  // namespace halfamp::detail
