if not have_libtorch
  subdir_done()
endif

gpt_example = executable(
  'gpt',
  'gpt.cpp',
  'optimizers.cpp',
  dependencies: [libtorch_dep, openmp_dep, dependency('CLI11', required: false, disabler: true)],
  override_options: 'b_ndebug=true',
  build_by_default: false,
)

test(
  'gpt',
  find_program('python3'),
  args: [files('../../tests/examples/gpt.py'), gpt_example],
  suite: ['libtorch', 'once'],
  timeout: 600,
)
