// Users' names as valid UTF-8 on one line, with nothing that a terminal would obey.
#pragma once

#include <halfamp/core/error.hpp>

#include <algorithm>
#include <string>
#include <string_view>

namespace halfamp::detail {

inline constexpr std::string_view replacement_character = "\xef\xbf\xbd";

/// The length of the well-formed UTF-8 character that a text begins with, or 0.
inline std::size_t character_length(std::string_view text) {
  const auto byte = [&](std::size_t at) { return at < text.size() ? static_cast<unsigned char>(text[at]) : 0; };
  const int first = byte(0);
  if (first < 0x80) return 1;
  if (first < 0xc2 || first > 0xf4) return 0;
  const std::size_t length = first < 0xe0 ? 2 : first < 0xf0 ? 3 : 4;
  // The second byte's range rules out overlong forms, surrogates and what lies past U+10FFFF.
  if (byte(1) < (first == 0xe0 ? 0xa0 : first == 0xf0 ? 0x90 : 0x80)) return 0;
  if (byte(1) > (first == 0xed ? 0x9f : first == 0xf4 ? 0x8f : 0xbf)) return 0;
  for (std::size_t at = 2; at < length; ++at)
    if (byte(at) >> 6 != 2) return 0;
  return length;
}

/// Joins what `write` makes of each character. A byte that is no UTF-8 is given to it as U+FFFD.
template <class Write>
std::string map_characters(std::string_view text, const Write& write) {
  std::string result;
  while (!text.empty()) {
    const std::size_t length = character_length(text);
    result += write(length == 0 ? replacement_character : text.substr(0, length));
    text.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return result;
}

/// The number of a character that could end a line, steer a terminal or turn the text after it around, or -1 for any
/// other.
inline int control_code(std::string_view character) {
  const int last = static_cast<unsigned char>(character.back());
  if (character.size() == 1) return last < 0x20 || last == 0x7f ? last : -1;
  if (character[0] == '\xc2') return last < 0xa0 ? last : -1;
  if (character[0] != '\xe2') return -1;
  const int code = 0x2000 | (character[1] & 0x3f) << 6 | (last & 0x3f);
  return (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069) ? code : -1;
}

/// As in "\u000a".
inline std::string escape_of(int code) {
  std::string text = "\\u";
  for (int shift = 12; shift >= 0; shift -= 4) text += "0123456789abcdef"[code >> shift & 15];
  return text;
}

/// Valid UTF-8 on one line.
inline std::string printable(std::string_view text) {
  return map_characters(text, [](std::string_view character) {
    const int code = control_code(character);
    return code < 0 ? std::string{character} : escape_of(code);
  });
}

/// With its quotes. It can also stand inside an HTML script element.
inline std::string json_string(std::string_view text) {
  const auto write = [](std::string_view character) {
    if (character == "\"" || character == "\\") return concat('\\', character);
    const int code = character == "<" ? '<' : control_code(character);
    return code < 0 ? std::string{character} : escape_of(code);
  };
  return concat('"', map_characters(text, write), '"');
}

}  // namespace halfamp::detail
