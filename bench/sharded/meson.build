if have_mpi
  alias_target(
    'bench-sharded',
    executable(
      'sharded',
      'sharded.cpp',
      link_with: bare_loops,
      dependencies: [halfamp_dep, openmp_dep, mpi_dep],
      kwargs: bench_settings,
    ),
  )
endif
