// A rule's settings in a file.
#pragma once

#include <halfamp/interop/safetensors/names.hpp>

namespace halfamp::detail::safetensors {

inline std::string json_of(const std::vector<unsigned char*>& bytes) { return json_string(text_of(bytes)); }

template <class Rule>
void write_settings(Rule rule, json_writer& group) {
  visit_settings(rule, [&](std::string_view name, const auto& setting) { group.add(name, json_of(setting)); });
}

// These say whether the stored value fits the setting.
inline bool read_setting(const json& stored, double& setting) { return setting = stored.number(), true; }
inline bool read_setting(const json& stored, bool& setting) { return setting = stored.flag(), true; }

inline bool read_setting(const json& stored, const std::vector<unsigned char*>& bytes) {
  if (stored.text().size() != 2 * bytes.size()) return false;
  const char* digits = stored.text().data();
  for (unsigned char* byte : bytes) {
    if (std::from_chars(digits, digits + 2, *byte, 16).ptr != digits + 2)
      stored.file->damaged(quote(stored.key), " is not hexadecimal");
    digits += 2;
  }
  return true;
}

/// Returns false if the group was saved from another rule. The settings that it lacks then stay as they are.
template <class Rule>
bool read_settings(const json& group, Rule& rule) {
  bool has_all = true;
  visit_settings(rule, [&](std::string_view name, auto& setting) {
    const json* stored = group.find(name);
    if (stored == nullptr || !read_setting(*stored, setting)) has_all = false;
  });
  return has_all;
}

}  // namespace halfamp::detail::safetensors
