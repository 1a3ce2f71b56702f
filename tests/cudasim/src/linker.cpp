#include "linker.h"

#include <algorithm>

#include "decoder.h"

namespace cudasim {
namespace {

constexpr u64 kSharedGap = kReservedShared, kLocalGap = 64;

template <class Visit>
void visit_names(const std::vector<ptx::Operand>& operands, const Visit& visit) {
  for (const ptx::Operand& operand : operands) {
    if (!operand.name.empty() && operand.name[0] != '%') visit(operand.name);
    visit_names(operand.items, visit);
  }
}

}  // namespace

Region Layout::add(u64 size, u64 align, u64 gap) {
  const u64 offset = round_up(valid.size() + gap, align);
  valid.resize(offset, false);
  valid.resize(offset + size, true);
  declared += size;
  used |= size != 0;
  return {u32(offset), u32(size)};
}

Program Linker::link(Module& module, const ptx::Function& kernel) {
  Linker linker(module);
  Program& program = linker.program_;
  program.unit = &module.unit();
  program.kernel = &kernel;
  program.name = demangle(kernel.name);
  program.carry = program.registers++;
  linker.constant(0);
  linker.collect(kernel);
  linker.lay_out_shared();
  for (const ptx::Function* function : linker.functions_) linker.translate(*function);
  return std::move(program);
}

void Linker::collect(const ptx::Function& function) {
  if (!seen_.insert(&function).second) return;
  for (const ptx::Statement& statement : function.body) {
    visit_names(statement.operands, [&](std::string_view name) {
      if (const auto* callee = module_.function(name); callee && !callee->is_kernel) collect(*callee);
      if (const auto* variable = module_.variable(name); variable && variable->space == Space::Shared)
        shared_offsets_[variable];
    });
    // An indirect call ends with the name of a prototype, after its argument list.
    if (statement.opcode == "call" && statement.operands.size() > 2 &&
        statement.operands.back().kind == ptx::Operand::Name)
      collect_address_taken();
  }
  functions_.push_back(&function);
}

void Linker::collect_address_taken() {
  const auto include = [&](std::string_view name) {
    if (const auto* function = module_.function(name); function && !function->is_kernel) collect(*function);
  };
  for (const ptx::Variable& variable : module_.unit().variables) visit_names(variable.initializer, include);
  for (const ptx::Function& function : module_.unit().functions)
    for (const ptx::Statement& statement : function.body)
      if (statement.opcode == "mov") visit_names(statement.operands, include);
}

void Linker::lay_out_shared() {
  const auto place = [&](const ptx::Variable& variable) {
    return program_.shared.add(variable.size, variable.align, kSharedGap).offset;
  };
  for (auto& [variable, offset] : shared_offsets_)
    if (!variable->external) offset = place(*variable);
  for (const ptx::Function* function : functions_)
    for (const ptx::Variable& variable : function->variables)
      if (variable.space == Space::Shared) shared_offsets_[&variable] = place(variable);
  program_.dynamic_shared_offset = program_.shared.add(0, 1024, kSharedGap).offset;
  for (auto& [variable, offset] : shared_offsets_)
    if (variable->external) offset = program_.dynamic_shared_offset;
}

void Linker::declare(const ptx::Function& function, Routine& routine) {
  const auto bind = [&](const ptx::Variable& variable, Window window, Region region) {
    symbols_[{variable.scope, variable.name}] = {variable.space, in_window(window, region.offset), region.size};
    return region;
  };
  const auto add_local = [&](const ptx::Variable& variable) {
    return bind(variable, kLocalWindow, program_.local.add(variable.size, variable.align, kLocalGap));
  };
  for (const ptx::Variable& param : function.params) {
    if (!function.is_kernel)
      routine.params.push_back(add_local(param));
    else
      program_.params.push_back(bind(param, kParamWindow, program_.param_space.add(param.size, param.align, 0)));
  }
  for (const ptx::Variable& result : function.results) routine.results.push_back(add_local(result));

  // Each call declares its arguments in a scope of its own; all those scopes share one area.
  std::map<u32, u64> scope_size;
  std::vector<std::pair<const ptx::Variable*, u64>> arguments;
  u64 area_size = 0;
  for (const ptx::Variable& variable : function.variables) {
    const auto key = std::pair(variable.scope, variable.name);
    if (variable.space == Space::Register) {
      registers_[key] = variable.numbered;
    } else if (variable.space == Space::Local) {
      add_local(variable);
    } else if (variable.space == Space::Shared) {
      symbols_[key] = {Space::Shared, shared_offsets_.at(&variable)};
    } else if (variable.space == Space::Param) {
      const u64 offset = round_up(scope_size[variable.scope], variable.align);
      area_size = std::max(area_size, scope_size[variable.scope] = offset + variable.size);
      arguments.emplace_back(&variable, offset);
    } else {
      symbols_[key] = {variable.space, module_.storage(variable).base};
    }
  }
  if (arguments.empty()) return;
  const u32 area = program_.local.add(area_size, 128, kLocalGap).offset;
  for (const auto& [variable, offset] : arguments)
    bind(*variable, kLocalWindow, {u32(area + offset), u32(variable->size)});
}

void Linker::translate(const ptx::Function& function) {
  function_ = &function;
  entry_ = program_.code.size();
  symbols_.clear();
  registers_.clear();
  labels_.clear();
  for (const ptx::Label& label : function.labels) labels_[{label.scope, label.name}] = label.statement;

  Routine routine;
  routine.address = module_.address_of(function);
  routine.entry = entry_;
  declare(function, routine);
  if (function.is_kernel) {
    program_.entry = entry_;
  } else {
    routine.return_pc = program_.registers++;
    program_.routines.push_back(std::move(routine));
  }

  for (const ptx::Statement& statement : function.body) {
    scope_ = statement.scope;
    program_.code.push_back(Decoder::decode(*this, statement));
  }
  static const ptx::Statement& implicit_return = *[] {
    auto* statement = new ptx::Statement;
    statement->opcode = statement->source = "ret";
    return statement;
  }();
  program_.code.push_back(Decoder::decode(*this, implicit_return));
}

Linker::Symbol Linker::resolve(std::string_view name) {
  const std::string_view family = name.substr(0, name.find_last_not_of("0123456789") + 1);
  for (u32 scope = scope_;; scope = function_->parent_scope[scope]) {
    if (const auto found = symbols_.find({scope, name}); found != symbols_.end()) return found->second;
    const auto single = registers_.find({scope, name}), numbered = registers_.find({scope, family});
    if ((single != registers_.end() && !single->second) ||
        (numbered != registers_.end() && numbered->second && family != name))
      return symbols_[{scope, name}] = {Space::Register, program_.registers++};
    if (scope == 0) break;
  }
  if (const ptx::Variable* variable = module_.variable(name)) {
    if (variable->space == Space::Shared) return {Space::Shared, shared_offsets_.at(variable)};
    return {variable->space, module_.storage(*variable).base};
  }
  if (const ptx::Function* function = module_.function(name)) return {Space::Generic, module_.address_of(*function)};
  if (name == "WARP_SZ") return {Space::Generic, kLanes};
  if (!specials_.contains(name)) {
    const auto value = special_register(name);
    if (!value) throw Unsupported{};
    if (name.starts_with("%reserved_smem")) {
      std::fill(&program_.shared.valid[kReservedSharedOffset], &program_.shared.valid[kReservedShared / 2], true);
      program_.shared.used = true;
    }
    program_.specials.push_back({specials_[name] = program_.registers++, value});
  }
  return {Space::Register, specials_[name]};
}

Slot Linker::constant(u64 value) {
  const auto [entry, added] = constants_.try_emplace(value, kConstantSlot | constants_.size());
  if (added) program_.constants.insert(program_.constants.end(), kLanes, value);
  return entry->second;
}

Slot Linker::named(std::string_view name, u64 offset) {
  const Symbol symbol = resolve(name);
  if (symbol.space != Space::Register) return constant(symbol.value + offset);
  if (offset) throw Unsupported{};
  return symbol.value;
}

Space Linker::space_of(std::string_view name) { return resolve(name).space; }

Region Linker::call_parameter(std::string_view name) {
  const Symbol symbol = resolve(name);
  if (symbol.space != Space::Param || symbol.value >> 48 != kLocalWindow) throw Unsupported{};
  return {u32(symbol.value), symbol.size};
}

u32 Linker::labelled_index(std::string_view name) {
  for (u32 scope = scope_;; scope = function_->parent_scope[scope]) {
    if (const auto found = labels_.find({scope, name}); found != labels_.end()) return found->second;
    if (scope == 0) throw Unsupported{};
  }
}

u32 Linker::label(std::string_view name) { return entry_ + labelled_index(name); }

const ptx::Statement& Linker::labelled(std::string_view name) { return function_->body.at(labelled_index(name)); }

}  // namespace cudasim
