// Exact counts of what ran: the report of --stats and the totals behind take_counters().
#pragma once

#include "executor.h"

namespace cudasim::stats {

void add(u64 Counters::* counter, u64 amount = 1);
void add_launch(const Launch&, const Counters&);

Counters& since_reset();
void print_report();  // covers the whole run, whatever was reset

}  // namespace cudasim::stats
