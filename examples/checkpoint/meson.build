if not halfamp_checkpoints_dep.found()
  subdir_done()
endif

checkpoint = executable(
  'checkpoint',
  'checkpoint.cpp',
  dependencies: [trainer_dep, halfamp_checkpoints_dep],
  override_options: ['b_ndebug=true', 'optimization=1'],
  build_by_default: false,
)
test(
  'checkpoint',
  find_program('../../tests/examples/checkpoint.sh'),
  args: checkpoint,
  env: ['OMP_WAIT_POLICY=passive'],
  suite: ['once', 'long'],
  timeout: 300,
)
