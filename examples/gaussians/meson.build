test(
  'example gaussians',
  executable('gaussians', 'gaussians.cpp', dependencies: halfamp_dep, override_options: 'optimization=0'),
  suite: 'once',
)
