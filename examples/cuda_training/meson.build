if have_cuda
  cuda_training = executable(
    'cuda_training',
    'cuda_training.cu',
    dependencies: halfamp_dep,
    override_options: ['optimization=plain', 'b_ndebug=true'],
  )
  test('cuda training', gpu_runner, args: cuda_training, suite: ['cuda', 'once', 'long'], timeout: 300)
else
  test('cuda training', find_program('sh'), args: ['-c', 'exit 77'], suite: 'once')
endif
