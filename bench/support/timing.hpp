// Times rivals against each other.
#pragma once

#include <algorithm>
#include <chrono>
#include <functional>
#include <vector>

namespace bench {

/// The seconds of each one's round that is `place`-th from its fastest. They take turns, so that a busy moment of the
/// machine hits all of them, after one round that is not timed.
inline std::vector<double> seconds_at(int place, const std::vector<std::function<void()>>& rivals, int rounds) {
  std::vector<std::vector<double>> times(rivals.size());
  for (int round = -1; round < rounds; ++round)
    for (std::size_t i = 0; i < rivals.size(); ++i) {
      const auto start = std::chrono::steady_clock::now();
      rivals[i]();
      if (round >= 0)
        times[i].push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
  std::vector<double> chosen;
  for (auto& each : times) {
    std::ranges::sort(each);
    chosen.push_back(each[static_cast<std::size_t>(place)]);
  }
  return chosen;
}

inline std::vector<double> median_seconds(const std::vector<std::function<void()>>& rivals, int rounds) {
  return seconds_at(rounds / 2, rivals, rounds);
}

}  // namespace bench
