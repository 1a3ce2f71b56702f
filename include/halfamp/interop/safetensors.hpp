// Saves and resumes a training run, in one file that safetensors readers can open. Needs nlohmann/json.
#pragma once

#include <halfamp/interop/safetensors/load.hpp>
#include <halfamp/interop/safetensors/save.hpp>
#include <halfamp/scaling/loss_scaler.hpp>
#include <halfamp/scaling/state_text.hpp>

namespace halfamp {

/// Writes the weights, their state, the counts of steps and the groups' options. An old file is replaced only by a
/// whole new one. Waits for the executor and for the disk. Refused in a capture, and while the weights hold the
/// average.
template <executor Executor, update_rule Rule>
void save_checkpoint(const std::filesystem::path& path, const fused_optimizer<Executor, Rule>& optimizer) {
  detail::safetensors::save(path, optimizer, {});
}

/// The same, with the scaler's state. Call it after `update()`.
template <executor Executor, update_rule Rule, class Scale>
void save_checkpoint(const std::filesystem::path& path, const fused_optimizer<Executor, Rule>& optimizer,
                     const loss_scaler<Executor, Scale>& scaler) {
  detail::safetensors::save(path, optimizer, {{"scaler", to_text(scaler.state())}});
}

/// Brings back all that was saved, the weights included, from any executor. The optimizer must have the same groups,
/// tensors of the same names, types and sizes in any order, and an average if the saved one had. The whole file is
/// verified first, so one that is refused changes nothing. Waits.
template <executor Executor, update_rule Rule>
void load_checkpoint(const std::filesystem::path& path, fused_optimizer<Executor, Rule>& optimizer) {
  detail::safetensors::load(detail::safetensors::reader{path}, optimizer, [] {});
}

/// The same, with the scaler's state. Also refuses a file that has none, and a scale that the scaler's rule forbids.
template <executor Executor, update_rule Rule, class Scale>
void load_checkpoint(const std::filesystem::path& path, fused_optimizer<Executor, Rule>& optimizer,
                     loss_scaler<Executor, Scale>& scaler) {
  const detail::safetensors::reader from{path};
  const auto text = from.contents().entries.find("scaler");
  if (text == from.contents().entries.end()) from.file.refuse("it was saved with no scaler: leave the scaler out");
  const scale_state<Scale> state = state_from_text<Scale>(text->second);
  detail::validate(state, scaler.rule());
  (void)scaler.state();  // refuses what would make `load` throw
  detail::safetensors::load(from, optimizer, [&] { scaler.load(state); });
}

/// The sizes of each array in a checkpoint, by its name there, for a trainer whose tensors grow and shrink. Reads only
/// the header.
[[nodiscard]] inline std::map<std::string, std::vector<std::size_t>> checkpoint_shapes(
    const std::filesystem::path& path) {
  const detail::safetensors::reader from{path};
  std::map<std::string, std::vector<std::size_t>> shapes;
  for (const auto& array : from.contents().arrays) shapes.emplace(array.name, array.shape);
  return shapes;
}

}  // namespace halfamp
