// Includes <immintrin.h> in a way that every supported nvcc can read.
#pragma once

#if defined(__x86_64__) && !defined(__CUDA_ARCH__)
// CUB and Thrust of CUDA 12.1 define _Float16 as a class, of which the header cannot make vectors.
#pragma push_macro("_Float16")
#undef _Float16

#if defined(__NVCC__) && __CUDACC_VER_MAJOR__ == 12 && !defined(__clang__)
// Late releases of each g++ call two built-ins that early releases of nvcc 12 lack. These do the same.
#define __builtin_ia32_ldtilecfg(config) asm volatile("ldtilecfg %0" : : "m"(*(const char(*)[64])(config)))
#define __builtin_ia32_sttilecfg(config) asm volatile("sttilecfg %0" : "=m"(*(char(*)[64])(config)))
#include <immintrin.h>
#undef __builtin_ia32_ldtilecfg
#undef __builtin_ia32_sttilecfg
#else
#include <immintrin.h>
#endif

#pragma pop_macro("_Float16")
#endif
