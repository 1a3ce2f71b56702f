/* Assertions for the tests in C. */
#pragma once

#include <halfamp/interop/c_api.h>
#include <stdio.h>
#include <string.h>

static int failures;

static inline void expect(bool holds, const char* text, int line) {
  if (holds) return;
  ++failures;
  fprintf(stderr, "line %d: %s (last error: %s)\n", line, text, halfamp_last_error());
}

#define CHECK(condition) expect((condition), #condition, __LINE__)
#define SUCCEEDS(call) expect((call) == 0, #call, __LINE__)
#define REFUSED(part, call) expect((call) == -1 && strstr(halfamp_last_error(), part) != NULL, #call, __LINE__)

static inline bool is_near(double value, double expected) { return value > expected - 1e-5 && value < expected + 1e-5; }
