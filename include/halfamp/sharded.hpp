// An optimizer whose state is spread over ranks. interop/mpi.hpp and interop/nccl.hpp have the ranks.
#pragma once

#include <halfamp/optim/sharded/sharded_optimizer.hpp>
