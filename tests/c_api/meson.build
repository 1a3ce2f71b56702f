add_languages('c', native: false)

c_api_library = shared_library(
  'halfamp_c',
  'definitions.cpp',
  dependencies: halfamp_dep,
  gnu_symbol_visibility: 'inlineshidden',
  override_options: ['optimization=0'],
)

foreach name : ['c_api', 'c_api_optimizer']
  test(
    name,
    executable(
      name + '_test',
      name + '_test.c',
      c_args: ['-std=c99', '-pedantic-errors'],
      dependencies: halfamp_dep,
      link_with: c_api_library,
    ),
  )
endforeach

test('c_api_ctypes', find_program('python3'), args: [files('ctypes_test.py'), c_api_library], suite: 'once')

test(
  'c_api_memory',
  executable(
    'c_api_memory_test',
    'memory_test.cpp',
    dependencies: test_dep,
    link_with: c_api_library,
    override_options: ['optimization=0'],
  ),
)
