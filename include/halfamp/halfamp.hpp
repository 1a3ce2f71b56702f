// What a training loop needs. In a .cu file, include <halfamp/cuda.cuh> instead.
#pragma once

#include <halfamp/core/config.hpp>
#include <halfamp/core/error.hpp>
#include <halfamp/core/float_traits.hpp>
#include <halfamp/core/scale_rule.hpp>
#include <halfamp/core/tensor_list.hpp>
#include <halfamp/cpu/executor.hpp>
#include <halfamp/module/mode_guard.hpp>
#include <halfamp/module/replace.hpp>
#include <halfamp/module/walk.hpp>
#include <halfamp/ops/accumulate.hpp>
#include <halfamp/ops/cast.hpp>
#include <halfamp/ops/inspect.hpp>
#include <halfamp/optim/adamw.hpp>
#include <halfamp/optim/sgd.hpp>
#include <halfamp/scaling/hysteresis.hpp>
#include <halfamp/scaling/loss_scaler.hpp>
#include <halfamp/scaling/state_text.hpp>
#include <halfamp/scope/compute_dtype.hpp>
#include <halfamp/scope/global_policy.hpp>
