// FP8 with delayed, current or block scaling. In a .cu file, include <halfamp/cuda.cuh> as well.
#pragma once

#include <halfamp/fp8/blocks.hpp>
#include <halfamp/fp8/current.hpp>
#include <halfamp/fp8/delayed_scaler.hpp>
#include <halfamp/fp8/mx_matrix.hpp>
#include <halfamp/fp8/state_text.hpp>
#include <halfamp/fp8/update_across.hpp>
#include <halfamp/fp8/update_all.hpp>
#include <halfamp/halfamp.hpp>
