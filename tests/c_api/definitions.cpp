#include <halfamp/interop/c_api_optimizer_definitions.hpp>
