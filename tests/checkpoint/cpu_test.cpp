#include "checkpoint/file_cases.hpp"
#include "checkpoint/resume_cases.hpp"
