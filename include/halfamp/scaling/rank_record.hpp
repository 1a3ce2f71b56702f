// The record that each rank contributes to a check, and how all of them become one result.
#pragma once

#include <halfamp/cpu/float_mode.hpp>
#include <halfamp/ops/summary.hpp>
#include <halfamp/scaling/reducer.hpp>

#include <vector>

namespace halfamp::detail {

/// What ranks must agree on, or they would apply different factors.
struct rank_settings {
  double scale;
  double divisor;
  /// 0 for no clipping.
  double max_norm;
  /// 0 for no limit.
  double skip_above_norm;
  gradients layout;
  /// A hash of a sharded optimizer's tensors and options.
  std::uint32_t setup = 0;

  [[nodiscard]] HALFAMP_DETAIL_INLINE bool matches(const rank_settings& other) const {
    return to_bits(scale) == to_bits(other.scale) && to_bits(divisor) == to_bits(other.divisor) &&
           to_bits(max_norm) == to_bits(other.max_norm) && to_bits(skip_above_norm) == to_bits(other.skip_above_norm) &&
           layout == other.layout && setup == other.setup;
  }

  [[nodiscard]] std::string describe() const {
    return concat("scale ", scale, ", divisor ", divisor, to_bits(max_norm) != 0 ? concat(", max_norm ", max_norm) : "",
                  to_bits(skip_above_norm) != 0 ? concat(", skip_above_norm ", skip_above_norm) : "",
                  layout == gradients::sharded ? " and sharded gradients" : " and replicated gradients");
  }
};

struct rank_record {
  summary sharded;
  summary replicated;
  rank_settings settings;
  /// This rank's `skip_if` is set.
  bool is_flagged;
  /// A checksum of the rest, never 0. A collective that fails on a stream may write nothing, or a part of a record.
  std::uint64_t seal;

  [[nodiscard]] HALFAMP_DETAIL_INLINE std::uint64_t checksum() const {
    std::uint64_t sum = mix(mix(mix(static_cast<std::uint64_t>(settings.layout), settings.setup), sharded), replicated);
    sum = mix(mix(mix(sum, to_bits(settings.scale)), to_bits(settings.divisor)), to_bits(settings.max_norm));
    return mix(mix(sum, to_bits(settings.skip_above_norm)), is_flagged ? 1 : 0) | 1;
  }

 private:
  HALFAMP_DETAIL_INLINE static std::uint64_t mix(std::uint64_t sum, std::uint64_t word) {
    sum = (sum ^ word) * 0x9E3779B97F4A7C15;
    return sum ^ sum >> 32;
  }

  HALFAMP_DETAIL_INLINE static std::uint64_t mix(std::uint64_t sum, const summary& part) {
    sum = mix(mix(mix(sum, to_bits(part.small)), to_bits(part.medium)), to_bits(part.large));
    return mix(mix(sum, part.peak), part.first_nonfinite);
  }
};

struct rank_total {
  /// Its `first_nonfinite` is an index in the list of `rank`.
  summary total;
  /// The lowest rank with a value that is not finite, or -1.
  int rank = -1;
  /// The lowest rank whose settings are not those of rank 0, or -1.
  int dissenter = -1;
  /// The lowest rank whose record did not arrive whole, or -1. The other members then mean nothing.
  int missing = -1;
  bool is_flagged = false;
};

HALFAMP_DETAIL_INLINE bool has_larger_norm(const summary& a, const summary& b) {
  const scaled_norm x = a.norm(), y = b.norm();
  return to_bits(x.unit) != to_bits(y.unit) ? to_bits(x.unit) > to_bits(y.unit) : to_bits(x.root) > to_bits(y.root);
}

/// Of the replicated parts the largest counts. They should be equal, but a rank may hold none.
HALFAMP_DETAIL_INLINE rank_total combine_ranks(const rank_record* records, int ranks) {
  rank_total result;
  summary replicated;
  std::uint32_t first_nonfinite = summary::none;
  for (int rank = 0; rank < ranks; ++rank) {
    const rank_record record = records[rank];
    if (record.seal != record.checksum()) return {{}, -1, -1, rank};
    if (result.dissenter < 0 && !record.settings.matches(records[0].settings)) result.dissenter = rank;
    result.is_flagged |= record.is_flagged;
    summary own = record.sharded;
    own.see_nonfinite(record.replicated.first_nonfinite);
    own.see_peak(record.replicated.peak);
    if (result.rank < 0 && !own.finite()) {
      result.rank = rank;
      first_nonfinite = own.first_nonfinite;
    }
    result.total.merge(own);
    if (has_larger_norm(record.replicated, replicated)) replicated = record.replicated;
  }
  result.total.merge(replicated);
  result.total.first_nonfinite = first_nonfinite;
  return result;
}

inline int checked_ranks(int ranks) {
  if (ranks < 1 || ranks > 1 << 24) fail("the reducer has ", ranks, " ranks: give one with 1 to 2^24");
  return ranks;
}

/// Not inlined, so that none of its arithmetic moves ahead of the caller's change of floating-point mode.
[[gnu::noinline]] inline rank_total combine_on_host(const std::vector<rank_record>& records) {
  const rank_total result = combine_ranks(records.data(), static_cast<int>(records.size()));
  if (result.missing >= 0)
    fail("the reducer's all_gather returned without the record of rank ", result.missing,
         ": it must put every rank's bytes into `all`, or throw, and all ranks must run one version of halfamp");
  if (result.dissenter >= 0)
    fail("rank 0 checks with ", records[0].settings.describe(), ", but rank ", result.dissenter, " with ",
         records[static_cast<std::size_t>(result.dissenter)].settings.describe(),
         ": give every rank the same rule, state and options, and check each step through the reducer");
  return result;
}

/// One collective. Every rank gets the same result, or the same refusal.
template <gathers_on_host Reducer>
rank_total gather_on_host(Reducer& reducer, const rank_record& mine, std::vector<rank_record>& records) {
  records.assign(static_cast<std::size_t>(checked_ranks(reducer.ranks())), rank_record{});
  reducer.all_gather(static_cast<const void*>(&mine), static_cast<void*>(records.data()), sizeof mine);
  const default_float_mode mode;
  return combine_on_host(records);
}

}  // namespace halfamp::detail
