// The README's loop, for the type ELEMENT. run.py compiles it as C++ and as CUDA. With no ELEMENT it is the include
// alone.
#ifdef __CUDACC__
#include <halfamp/cuda.cuh>
#else
#include <halfamp/halfamp.hpp>
#endif

#ifdef ELEMENT
void backward(int batch, float scale);

void train(ELEMENT* weights, ELEMENT* gradients, std::size_t count, int batches) {
#ifdef __CUDACC__
  const halfamp::cuda_executor exec{cudaStreamPerThread};
#else
  const halfamp::cpu_executor exec;
#endif
  halfamp::loss_scaler scaler{exec};
  halfamp::adamw opt{exec, halfamp::adamw_options{.lr = 1e-3}};
  opt.add(weights, gradients, count, "fc1");
  for (int batch = 0; batch < batches; ++batch) {
    backward(batch, scaler.scale());
    opt.step(scaler.check(opt.gradients(), halfamp::check_options{.max_norm = 1.0}));
    scaler.update();
  }
}
#endif
