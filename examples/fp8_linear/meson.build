fp8_linear = executable(
  'fp8_linear',
  'fp8_linear.cpp',
  dependencies: trainer_dep,
  override_options: ['b_ndebug=true', 'optimization=1'],
  build_by_default: false,
)
test('example fp8_linear', fp8_linear, env: ['OMP_WAIT_POLICY=passive'], suite: ['once', 'long'], timeout: 300)
