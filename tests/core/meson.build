test(
  'core',
  executable(
    'core_test',
    'convert_test.cpp',
    'scale_rule_test.cpp',
    'tensor_list_test.cpp',
    '../scaling/state_text_test.cpp',
    dependencies: test_dep,
    override_options: 'optimization=0',
  ),
)

test(
  'misuse',
  find_program('misuse.sh'),
  args: [meson.project_source_root() / 'include', meson.get_compiler('cpp').cmd_array()],
  suite: 'once',
  timeout: 300,
)

# Unoptimised, so that no call is inlined and the first file's copy of each function is the one that runs.
mixed_flags = []
bare_flags = ['-fno-exceptions', '-fno-rtti'] + (host_machine.cpu_family() == 'x86_64' ? ['-masm=intel'] : [])
foreach name, flags : {'bare': bare_flags, 'test': []}
  mixed_flags += static_library(
    'mixed_flags_' + name,
    'mixed_flags_@0@.cpp'.format(name),
    cpp_args: flags,
    dependencies: [test_dep, name == 'test' ? openmp_dep : []],
    override_options: 'optimization=0',
    build_by_default: false,
  ).extract_all_objects(recursive: false)
endforeach
foreach name, objects : {'first': mixed_flags, 'last': [mixed_flags[1], mixed_flags[0]]}
  program = executable('bare_' + name, objects: objects, dependencies: [test_dep, openmp_dep], build_by_default: false)
  test('a file with other flags linked ' + name, program, suite: 'once')
endforeach

if have_cuda
  cuda_headers_test = executable(
    'cuda_headers_test',
    'cuda_headers_test.cpp',
    dependencies: [test_dep, cuda_headers_dep],
    override_options: 'optimization=0',
    build_by_default: false,
  )
  test('conversions against CUDA', cuda_headers_test, suite: 'once')
else
  skipped_tests += 'conversions against CUDA'
endif
