if not have_mpi or not halfamp_checkpoints_dep.found()
  subdir_done()
endif

data_parallel = executable(
  'data_parallel',
  'data_parallel.cpp',
  dependencies: [trainer_dep, mpi_dep, halfamp_checkpoints_dep],
  override_options: 'b_ndebug=true',
  build_by_default: false,
)

test(
  'data parallel',
  find_program('python3'),
  args: [files('../../tests/ranks/data_parallel.py'), mpirun.full_path(), data_parallel],
  env: mpi_env + {'OMP_NUM_THREADS': '1'},
  is_parallel: false,
  suite: ['once', 'long'],
  timeout: 600,
)
