cublas_lt_dep = dependency('', required: false)
if have_cuda
  cublas_lt_dep = dependency('cuda', modules: ['cudart', 'cublasLt'], required: false)
endif
if cublas_lt_dep.found()
  cuda_fp8_linear = executable(
    'cuda_fp8_linear',
    'cuda_fp8_linear.cu',
    dependencies: [halfamp_dep, cublas_lt_dep],
    override_options: ['optimization=plain', 'b_ndebug=true'],
  )
  # Without a GPU that has FP8 products it is built, and then skipped.
  test('cuda fp8 linear', cuda_fp8_linear, suite: ['gpu', 'once', 'long'], timeout: 300)
else
  test('cuda fp8 linear', find_program('sh'), args: ['-c', 'exit 77'], suite: 'once')
endif
