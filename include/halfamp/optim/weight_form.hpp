// The ways in which a tensor's exact weights are kept, and how a pass reads and writes them.
#pragma once

#include <halfamp/engine/contract.hpp>
#include <halfamp/ops/stochastic.hpp>

namespace halfamp::detail {

/// The first operands of every pass over an optimizer's tensors.
enum : int { weights_operand, master_operand, first_other_operand };

/// How one tensor's bfloat16 weights are rounded from its master copy in one step.
struct weight_rounding {
  random_key key;
  bool at_random;
};

/// Brings finite values within a format's range, so that rounding cannot make them infinite.
template <dtype Format, class Pack>
HALFAMP_DETAIL_INLINE Pack saturated(const Pack& x) {
  const auto magnitudes = x.magnitudes();
  const auto limit = is_below(0x7f7fffffU, magnitudes) | +largest_bits<Format>;
  return Pack::from_bits(min(magnitudes, limit) | (x.bits() & 0x80000000U));
}

template <class Form, class... Operands>
struct form_signature : signature<Operands...> {
  using form = Form;
};

/// The exact weights are the master copy if there is one. bfloat16 weights with none are always rounded at random.
template <class Weight, bool HasMaster>
struct weight_form {
  using weight = Weight;
  static constexpr bool has_master = HasMaster;

  // The signatures of passes that call `load`, and both `load` and `store`.
  template <class... Others>
  using reading = form_signature<weight_form, std::conditional_t<HasMaster, absent, in<Weight>>,
                                 std::conditional_t<HasMaster, in<float>, absent>, Others...>;
  template <class... Others>
  using updating = form_signature<weight_form, std::conditional_t<HasMaster, out<Weight>, in_out<Weight>>,
                                  std::conditional_t<HasMaster, in_out<float>, absent>, Others...>;

  template <class Run>
  HALFAMP_DETAIL_INLINE static typename Run::pack load(const Run& run, int at) {
    return run.template load<(HasMaster ? master_operand : weights_operand)>(at);
  }

  template <class Run>
  HALFAMP_DETAIL_INLINE static void store(const Run& run, int at, const typename Run::pack& exact,
                                          const weight_rounding& rounding) {
    if constexpr (HasMaster) run.template store<master_operand>(at, exact);
    store_weights(run, at, exact, {rounding.key, rounding.at_random || !HasMaster});
  }

  template <class Run>
  HALFAMP_DETAIL_INLINE static void store_weights(const Run& run, int at, const typename Run::pack& exact,
                                                  const weight_rounding& rounding) {
    if constexpr (std::is_same_v<Weight, float>) {
      run.template store<weights_operand>(at, exact);
    } else {
      auto value = saturated<dtype_of<Weight>>(exact);
      if (std::is_same_v<Weight, bfloat16> && rounding.at_random)
        value = round_stochastically(value, rounding.key, run.elements(at));
      run.template store<weights_operand>(at, value);
    }
  }
};

template <class... Forms>
struct form_list {};

/// The forms that weights of one type can have.
template <class Weight>
using forms_of = std::conditional_t<std::is_same_v<Weight, bfloat16>,
                                    form_list<weight_form<bfloat16, true>, weight_form<bfloat16, false>>,
                                    form_list<weight_form<Weight, !std::is_same_v<Weight, float>>>>;

// `Signature<Form>` for the forms that have a master copy, and for all. `kind_of_form` gives a row's kind in either.
template <template <class> class Signature>
using for_master_forms = one_of<Signature<weight_form<float16, true>>, Signature<weight_form<bfloat16, true>>>;

template <template <class> class Signature>
using for_all_forms = one_of<Signature<weight_form<float16, true>>, Signature<weight_form<bfloat16, true>>,
                             Signature<weight_form<float, false>>, Signature<weight_form<bfloat16, false>>>;

constexpr std::uint8_t kind_of_form(dtype weights, bool has_master) {
  return static_cast<std::uint8_t>((has_master ? 0 : 2) + (weights == dtype::bfloat16 ? 1 : 0));
}

}  // namespace halfamp::detail
