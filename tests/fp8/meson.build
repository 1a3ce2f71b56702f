# With the CUDA toolkit, its own conversion is the reference on the CPU too.
cpu_tests += {
  'fp8 and report': executable(
    'fp8_report_test',
    'fp8_report_test.cpp',
    dependencies: [test_dep, openmp_dep, have_cuda ? cuda_headers_dep : []],
    override_options: 'optimization=1',
  ),
}
cuda_tests += {'fp8 and report cuda': files('fp8_report_test.cu')}

test(
  'fp8 and report text',
  executable(
    'fp8_report_text_test',
    'state_text_test.cpp',
    '../report/host_test.cpp',
    dependencies: test_dep,
    override_options: 'optimization=0',
  ),
)

# Its judges are PyTorch and torchao, so it runs with the tests that need PyTorch.
find_torchao = 'import importlib.util; assert importlib.util.find_spec("torchao")'
if get_option('libtorch').allowed() and run_command('python3', '-c', find_torchao, check: false).returncode() == 0
  peers_tool = executable('peers_tool', 'peers_tool.cpp', dependencies: halfamp_dep, override_options: 'optimization=1')
  test('fp8 peers', find_program('peers_test.py'), args: peers_tool, suite: ['libtorch', 'once'], timeout: 300)
else
  skipped_tests += 'fp8 peers'
endif

# For .ci/page, which needs Chromium.
executable(
  'write_page',
  '../report/write_page.cpp',
  include_directories: '..',
  dependencies: halfamp_dep,
  override_options: 'optimization=0',
  build_by_default: false,
)
