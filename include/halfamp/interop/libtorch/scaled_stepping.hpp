// What a grad_scaler needs of an optimizer to leave the unscaling to it.
#pragma once

#include <halfamp/core/config.hpp>

namespace halfamp::detail::aten {

class HALFAMP_DETAIL_VISIBLE scaled_stepping {
 public:
  virtual ~scaled_stepping() = default;

  /// Refuses the options, parameters and gradients that a step would.
  virtual void require_steppable() const = 0;

  /// Steps by the gradients times `factor`, and writes none of them.
  virtual void step_scaled(double factor) = 0;
};

}  // namespace halfamp::detail::aten
