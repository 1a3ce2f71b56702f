if halfamp_checkpoints_dep.found()
  alias_target(
    'bench-checkpoint',
    executable(
      'checkpoint',
      'checkpoint.cpp',
      dependencies: [halfamp_checkpoints_dep, openmp_dep],
      kwargs: bench_settings,
    ),
  )
endif
