test(
  'example lazy_adamw',
  executable('lazy_adamw', 'lazy_adamw.cpp', dependencies: halfamp_dep, override_options: 'optimization=0'),
  suite: 'once',
)
