// The JSON in a checkpoint's header. nlohmann/json parses it into a tree of halfamp's own, since the library's tree has
// no limits, drops repeated keys in silence, and allocates while it is destroyed.
#pragma once

#include <halfamp/core/printable.hpp>
#include <halfamp/cpu/float_mode.hpp>

#if !__has_include(<nlohmann/json.hpp>)
#error "halfamp's checkpoints need nlohmann/json 3.9 or later: install nlohmann-json3-dev, or add its include folder"
#endif
#include <nlohmann/json.hpp>

#include <vector>

namespace halfamp::detail::safetensors {

inline constexpr std::size_t max_depth = 8, max_values = std::size_t{1} << 22;

/// A name in a message, which may come from a damaged file.
inline std::string quote(std::string_view name) {
  constexpr std::size_t longest = 200;
  return concat('\'', printable(name.substr(0, longest)), name.size() > longest ? "...'" : "'");
}

/// Refusals of one file.
struct source {
  std::string path;

  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... why) const {
    fail("cannot load '", printable(path), "': ", why...);
  }

  template <class... Parts>
  [[noreturn]] void damaged(const Parts&... how) const {
    refuse("it is damaged: ", how..., "; use another copy, or an earlier checkpoint");
  }
};

/// One value. Asking it for what it is not refuses its file.
struct json {
  /// A `count` is an integer that is not negative.
  enum class kind : std::uint8_t { null, flag, count, number, text, list, object };

  const source* file;
  kind is = kind::null;
  /// In a list, the list's.
  std::string key = {};
  std::uint64_t integer = 0;
  double real = 0;
  std::string characters = {};
  /// An object's are sorted by key.
  std::vector<json> children = {};

  [[nodiscard]] bool is_null() const { return is == kind::null; }
  [[nodiscard]] bool flag() const { return as(kind::flag, "true or false").integer != 0; }
  [[nodiscard]] std::uint64_t count() const { return as(kind::count, "a count").integer; }
  [[nodiscard]] double number() const { return is == kind::count ? real : as(kind::number, "a number").real; }
  [[nodiscard]] const std::string& text() const { return as(kind::text, "text").characters; }
  [[nodiscard]] const std::vector<json>& list() const { return as(kind::list, "a list").children; }
  [[nodiscard]] const std::vector<json>& members() const { return as(kind::object, "an object").children; }

  [[nodiscard]] const json* find(std::string_view name) const {
    const auto found =
        std::partition_point(members().begin(), children.end(), [&](const json& each) { return each.key < name; });
    return found != children.end() && found->key == name ? &*found : nullptr;
  }

  [[nodiscard]] const json& at(std::string_view name) const {
    const json* found = find(name);
    if (found == nullptr) file->damaged(quote(key), " lacks ", quote(name));
    return *found;
  }

 private:
  const json& as(kind wanted, const char* what) const {
    if (is != wanted) file->damaged(quote(key), " is not ", what);
    return *this;
  }
};

/// Takes the parser's events.
class json_builder {
 public:
  json_builder(const source& file, std::string_view name, std::size_t limit)
      : top_{&file}, name_(name), key_(name), limit_(limit) {}

  json take() { return std::move(top_.children.at(0)); }

  bool null() { return add(json::kind::null); }
  bool boolean(bool value) { return add(json::kind::flag, value ? 1 : 0); }
  bool number_unsigned(std::uint64_t value) { return add(json::kind::count, value, static_cast<double>(value)); }
  bool number_integer(std::int64_t value) { return add(json::kind::number, 0, static_cast<double>(value)); }
  bool number_float(double value, const std::string&) { return add(json::kind::number, 0, value); }
  bool binary(nlohmann::json::binary_t&) { return false; }
  bool start_array(std::size_t) { return open(json::kind::list); }
  bool start_object(std::size_t) { return open(json::kind::object); }

  bool string(std::string& value) {
    add(json::kind::text);
    open_.back()->children.back().characters = std::move(value);
    return true;
  }

  bool key(std::string& name) {
    key_ = std::move(name);
    return true;
  }

  bool end_array() {
    open_.pop_back();
    return true;
  }

  bool end_object() {
    std::vector<json>& members = open_.back()->children;
    std::sort(members.begin(), members.end(), [](const json& a, const json& b) { return a.key < b.key; });
    for (std::size_t i = 1; i < members.size(); ++i)
      if (members[i].key == members[i - 1].key) top_.file->damaged(quote(members[i].key), " comes twice");
    return end_array();
  }

  [[noreturn]] bool parse_error(std::size_t position, const std::string&, const std::exception&) const {
    refuse_at(position - 1);
  }

  [[noreturn]] void refuse_at(std::size_t byte) const {
    top_.file->damaged(quote(name_), " is not JSON at its byte ", byte);
  }

 private:
  bool add(json::kind is, std::uint64_t integer = 0, double real = 0) {
    if (++values_ > limit_) top_.file->refuse("its header has more than the limit of ", limit_, " values");
    json& parent = *open_.back();
    // A list's key is cut, since each element has a copy.
    parent.children.push_back(
        {top_.file, is, parent.is == json::kind::list ? parent.key.substr(0, 15) : std::move(key_), integer, real});
    return true;
  }

  bool open(json::kind is) {
    if (open_.size() > max_depth) top_.file->refuse("its header is nested deeper than the limit of ", max_depth);
    add(is);
    open_.push_back(&open_.back()->children.back());
    return true;
  }

  json top_;
  std::string_view name_;
  std::string key_;
  std::vector<json*> open_{&top_};
  std::size_t limit_, values_ = 0;
};

inline json parse_json(const source& file, std::string_view name, std::string_view text,
                       std::size_t limit = max_values) {
  const default_float_mode mode;
  json_builder builder{file, name, limit};
  // The parser would take a zero for the end.
  if (const std::size_t zero = text.find('\0'); zero != text.npos) builder.refuse_at(zero);
  nlohmann::json::sax_parse(text.data(), text.data() + text.size(), &builder);
  return builder.take();
}

/// Writes an object or a list, with its members in the order given.
class json_writer {
 public:
  json_writer& add(std::string_view value) {
    (text_ += text_.empty() ? "" : ",") += value;
    return *this;
  }

  json_writer& add(std::string_view key, std::string_view value) { return add(concat(json_string(key), ':', value)); }

  [[nodiscard]] std::string object() const { return concat('{', text_, '}'); }
  [[nodiscard]] std::string list() const { return concat('[', text_, ']'); }

 private:
  std::string text_;
};

inline std::string json_of(bool flag) { return flag ? "true" : "false"; }

/// Exact, and never one that Python would take for an integer.
inline std::string json_of(double number) {
  const default_float_mode mode;  // the standard library prints a subnormal as 0 under -ffast-math
  const std::string text = concat(number);
  return text.find_first_of(".e") == text.npos ? text + ".0" : text;
}

}  // namespace halfamp::detail::safetensors
