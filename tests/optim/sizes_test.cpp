#include "optim/size_cases.hpp"
