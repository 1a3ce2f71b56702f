#include "ptx.h"

#include <algorithm>
#include <bit>
#include <cctype>
#include <cstdlib>

namespace cudasim::ptx {
namespace {

using std::string_view;

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_word(char c) { return std::isalnum(u8(c)) || c == '_' || c == '$' || c == '%'; }

class Parser {
 public:
  explicit Parser(string_view source) : source_(source) { advance(); }

  Unit parse_unit() {
    Unit unit;
    bool external = false;
    while (!token_.empty()) {
      if (accept(".extern")) {
        external = true;
        continue;
      }
      if (accept(".visible") || accept(".weak") || accept(".common")) continue;
      if (accept(".version") || accept(".address_size")) {
        advance();
      } else if (accept(".target")) {
        unit.target = std::atoi(token_.data() + 3);
        skip_line();
      } else if (accept(".file")) {
        const u64 number = integer();
        unit.files.resize(std::max<u64>(unit.files.size(), number + 1));
        unit.files[number] = token_.substr(1, token_.size() - 2);
        skip_line();
      } else if (accept(".section")) {
        skip_past("}");
      } else if (accept(".pragma")) {
        skip_past(";");
      } else if (token_ == ".entry" || token_ == ".func") {
        unit.functions.push_back(function());
      } else {
        declarations(unit.variables, 0, external);
      }
      external = false;
    }
    return unit;
  }

 private:
  // Tokens are words, .directives, numbers, strings and single punctuation marks.
  void advance() {
    skip_blanks();
    const size_t start = at_;
    const char first = peek();
    if (first == '"') {
      at_ = std::min(source_.find('"', at_ + 1), source_.size() - 1) + 1;
    } else if (is_digit(first)) {
      while (is_word(peek()) || peek() == '.') ++at_;
    } else if (is_word(first) || first == '.') {
      for (++at_; is_word(peek()) || (peek() == ':' && peek(1) == ':');) at_ += peek() == ':' ? 2 : 1;
    } else if (first) {
      ++at_;
    }
    token_ = source_.substr(start, at_ - start);
  }

  void skip_blanks() {
    for (;;) {
      size_t end = at_ + 1;
      if (peek() == '/' && peek(1) == '/')
        end = std::min(source_.find('\n', at_), source_.size());
      else if (peek() == '/' && peek(1) == '*')
        end = std::min(source_.find("*/", at_), source_.size() - 2) + 2;
      else if (!std::isspace(u8(peek())))
        return;
      for (; at_ < end; ++at_) line_ += source_[at_] == '\n';
    }
  }

  char peek(size_t ahead = 0) const { return at_ + ahead < source_.size() ? source_[at_ + ahead] : '\0'; }
  bool at_directive() const { return token_.starts_with('.'); }

  [[noreturn]] void unexpected() const {
    fail(text("PTX line %u: cannot parse '%s'", line_, std::string(token_).c_str()));
  }

  string_view next() {
    if (token_.empty()) unexpected();
    const string_view token = token_;
    advance();
    return token;
  }

  bool accept(string_view token) { return token_ == token && (advance(), true); }
  void expect(string_view token) {
    if (!accept(token)) unexpected();
  }
  void skip_past(string_view token) {
    while (next() != token) {
    }
  }
  void skip_line() {
    for (const u32 line = line_; line_ == line && !token_.empty();) advance();
  }

  u64 integer() {
    const bool negative = accept("-");
    if (token_.empty() || !is_digit(token_[0])) unexpected();
    const string_view digits = next();
    const u64 value = digits.starts_with("0b") ? std::strtoull(digits.data() + 2, nullptr, 2)
                                               : std::strtoull(digits.data(), nullptr, 0);
    return negative ? -value : value;
  }

  Operand literal() {
    Operand result;
    const bool negative = accept("-");
    const char radix = token_.size() > 2 && token_[0] == '0' ? char(std::tolower(token_[1])) : '\0';
    if (radix == 'f' || radix == 'd') {
      result.kind = radix == 'f' ? Operand::Single : Operand::Double;
      result.value = std::strtoull(next().data() + 2, nullptr, 16);
    } else if (token_.find('.') != string_view::npos) {
      result.kind = Operand::Double;
      result.value = std::bit_cast<u64>(std::strtod(next().data(), nullptr));
    } else {
      result.kind = Operand::Integer;
      result.value = negative ? -integer() : integer();
      return result;
    }
    if (negative) result.value ^= (result.kind == Operand::Single ? kF32 : kF64).sign();
    return result;
  }

  Operand operand() {
    Operand result;
    if (token_ == "{" || token_ == "(") {
      const string_view close = next() == "{" ? "}" : ")";
      result.kind = Operand::List;
      for (; !accept(close); accept(",")) result.items.push_back(operand());
    } else if (accept("[")) {
      result = operand();
      result.kind = Operand::Address;
      skip_past("]");  // only texture and tensor operands have more; their opcodes are rejected later
    } else if (token_ == "-" || (!token_.empty() && is_digit(token_[0]))) {
      result = literal();
    } else {
      result.negated = accept("!");
      result.name = next();
      if ((result.generic = result.name == "generic" && accept("("))) {
        result.name = next();
        expect(")");
      }
      while (at_directive())  // %tid.x
        result.name = string_view(result.name.begin(), next().end());
      while (accept("+") || token_ == "-") result.value += integer();
    }
    if (!accept("|")) return result;
    Operand pair;
    pair.kind = Operand::List;
    pair.items = {result, operand()};
    return pair;
  }

  // Everything of a declaration that precedes the name.
  Variable qualifiers() {
    Variable variable;
    const auto space = space_named(token_);
    if (!space) unexpected();
    variable.space = *space;
    u64 vector = 1;
    bool pointee = false;  // what follows .ptr describes the memory pointed to
    for (advance(); at_directive();) {
      const string_view word = next();
      if (word == ".align") {
        const u64 align = integer();
        if (!pointee) variable.align = align;
      } else if (word == ".attribute") {
        expect("(");
        variable.managed = token_ == ".managed";
        skip_past(")");
      } else if (word == ".v2" || word == ".v4") {
        vector = word[2] - '0';
      } else if (const auto type = type_named(word)) {
        variable.type = *type;
      } else {
        pointee |= word == ".ptr";
      }
    }
    variable.size = variable.type.bytes() * vector;
    variable.align = std::max(variable.align, variable.size);
    return variable;
  }

  Variable declarator(Variable variable) {
    variable.name = next();
    if ((variable.numbered = accept("<"))) skip_past(">");
    for (; accept("["); expect("]")) variable.size *= token_ == "]" ? 0 : integer();
    if (accept("=")) {
      flatten(operand(), variable.initializer);
      variable.size = std::max<u64>(variable.size, variable.initializer.size() * variable.type.bytes());
    }
    return variable;
  }

  static void flatten(const Operand& value, std::vector<Operand>& out) {
    if (value.kind != Operand::List) out.push_back(value);
    for (const Operand& item : value.items) flatten(item, out);
  }

  void declarations(std::vector<Variable>& out, u32 scope, bool external) {
    Variable common = qualifiers();
    common.scope = scope;
    common.external = external;
    do out.push_back(declarator(common));
    while (accept(","));
    expect(";");
  }

  std::vector<Variable> parameter_list() {
    std::vector<Variable> list;
    if (accept("("))
      for (; !accept(")"); accept(",")) list.push_back(declarator(qualifiers()));
    return list;
  }

  Function function() {
    Function result;
    result.is_kernel = next() == ".entry";
    result.results = parameter_list();
    result.name = next();
    result.params = parameter_list();
    while (at_directive()) {
      const string_view directive = next();
      if (directive == ".pragma") {
        skip_past(";");
        continue;
      }
      std::vector<u32> values;
      for (; !token_.empty() && is_digit(token_[0]); accept(",")) values.push_back(integer());
      values.resize(3, 1);
      if (directive == ".maxntid" || directive == ".reqntid")
        result.max_threads = std::min(1024u, values[0] * values[1] * values[2]);
      if (directive == ".reqntid") result.required_block = values;
      result.uses_clusters |= directive == ".reqnctapercluster" || directive == ".explicitcluster";
    }
    if (!accept(";")) body(result);
    return result;
  }

  void body(Function& function) {
    function.defined = true;
    u32 scope = 0, file = 0, file_line = 0;
    for (expect("{");;) {
      if (accept("{")) {
        function.parent_scope.push_back(scope);
        scope = function.parent_scope.size() - 1;
      } else if (accept("}")) {
        if (scope == 0) return;
        scope = function.parent_scope[scope];
      } else if (accept(".loc")) {
        file = integer();
        file_line = integer();
        skip_line();
      } else if (accept(".pragma") || accept(".callprototype") || accept(".calltargets")) {
        skip_past(";");
      } else if (at_directive() && token_ != ".branchtargets") {
        declarations(function.variables, scope, false);
      } else if (!accept(";")) {
        Statement statement;
        statement.scope = scope;
        statement.file = file;
        statement.file_line = file_line;
        label_or_statement(function, std::move(statement));
      }
    }
  }

  void label_or_statement(Function& function, Statement statement) {
    const char* start = token_.data();
    statement.line = line_;
    if (accept("@")) statement.guard = operand();
    statement.opcode = next();
    if (accept(":")) {
      function.labels.push_back({statement.opcode, statement.scope, u32(function.body.size())});
      return;
    }
    while (at_directive()) statement.modifiers.push_back(next());
    for (; token_ != ";"; accept(",")) statement.operands.push_back(operand());
    statement.source = string_view(start, next().end());
    function.body.push_back(std::move(statement));
  }

  string_view source_, token_;
  size_t at_ = 0;
  u32 line_ = 1;
};

}  // namespace

Unit parse(string_view source) { return Parser(source).parse_unit(); }

std::optional<Type> type_named(string_view name) {
  static constexpr std::pair<string_view, Type> kTypes[] = {
      {".pred", {Type::Predicate, 1, 1, {}}},   {".f32", {Type::Float, 32, 1, kF32}},
      {".f64", {Type::Float, 64, 1, kF64}},     {".tf32", {Type::Float, 32, 1, kTF32}},
      {".f16", {Type::Float, 16, 1, kF16}},     {".f16x2", {Type::Float, 32, 2, kF16}},
      {".bf16", {Type::Float, 16, 1, kBF16}},   {".bf16x2", {Type::Float, 32, 2, kBF16}},
      {".e4m3x2", {Type::Float, 16, 2, kE4M3}}, {".e5m2x2", {Type::Float, 16, 2, kE5M2}},
      {".u16x2", {Type::Unsigned, 32, 2, {}}},  {".s16x2", {Type::Signed, 32, 2, {}}},
  };
  for (const auto& [known, type] : kTypes)
    if (name == known) return type;
  if (name.size() < 3) return {};
  const size_t kind = string_view("bus").find(name[1]);
  const string_view bits = name.substr(2);
  if (kind == string_view::npos || (bits != "8" && bits != "16" && bits != "32" && bits != "64")) return {};
  return Type{Type::Kind(Type::Bits + kind), u8(std::atoi(bits.data())), 1, {}};
}

std::optional<Space> space_named(string_view name) {
  if (name == ".reg") return Space::Register;
  if (name == ".global") return Space::Global;
  if (name == ".const") return Space::Const;
  if (name == ".local") return Space::Local;
  // A cluster is always a single block here.
  if (name == ".shared" || name == ".shared::cta" || name == ".shared::cluster") return Space::Shared;
  if (name == ".param" || name == ".param::entry" || name == ".param::func") return Space::Param;
  return {};
}

u64 literal_bits(const Operand& literal, Type type) {
  if (type.kind == Type::Predicate) return literal.value != 0;
  if (!type.is_float() || literal.kind == Operand::Integer) return literal.value;
  const Format written = literal.kind == Operand::Single ? kF32 : kF64;
  return written == type.format ? literal.value : type.format.encode(written.decode(literal.value));
}

}  // namespace cudasim::ptx
